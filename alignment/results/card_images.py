"""What the model card says of a model that was trained on images."""

from typing import Any

from alignment.recipe.image_schema import CONNECTOR, LANGUAGE, TOWER, Images
from alignment.results.display import counted

_PARTS = {LANGUAGE: "the language model", CONNECTOR: "the connector", TOWER: "the vision tower"}
_ASKED = "What is in this image?"


def images_text(images: Images, summary: dict[str, Any] | None) -> str:
    """`summary` is that of the last stage's images, if it had any."""
    trained, frozen = ([_PARTS[part] for part in _PARTS if (part in images.parts) == kind] for kind in (True, False))
    data = f"had {counted(summary['count'], 'image')}" if summary else "had text alone, after one with images"
    said = [f"The last stage {data}. It trained {_joined(trained)}"]
    said += [f", and left {_joined(frozen)} frozen." if frozen else "."]
    said += [" The processor in this folder has the settings that it trained with."]
    if images.max_side:
        said += [f" Images were first shrunk to at most {images.max_side:,} pixels a side, which it does not do."]
    said += [
        " `AutoProcessor` may need torchvision, whose resizing differs slightly from Pillow's, which training used."
    ]
    return "".join(said) + "\n"


def images_code(images: Images, scores: bool, takes_parts: bool) -> str:
    """Follows the line that loads `model`. `takes_parts`: its processor finds images among a turn's parts."""
    lines = [
        "processor = AutoProcessor.from_pretrained(folder)",
        'image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")',
    ]
    if side := images.max_side:
        lines += [
            f"scale = min(1, {side} / max(image.size))",
            "image = image.resize([max(1, round(side * scale)) for side in image.size], Image.Resampling.LANCZOS)",
        ]
    if takes_parts:
        asked = f'[{{"type": "image", "image": image}}, {{"type": "text", "text": "{_ASKED}"}}]'
        said = '[{"type": "text", "text": "A cat."}]'
    else:
        asked, said = f'"<image>{_ASKED}"', '"A cat."'
    lines += [f'messages = [{{"role": "user", "content": {asked}}}]']
    lines += [f'messages.append({{"role": "assistant", "content": {said}}})'] * scores
    arguments = "messages" if scores else "messages, add_generation_prompt=True"
    if takes_parts:
        lines += [
            f'inputs = processor.apply_chat_template({arguments}, tokenize=True, return_dict=True, return_tensors="pt")'
        ]
    else:
        lines += [
            f"text = processor.tokenizer.apply_chat_template({arguments}, tokenize=False)",
            'before, after = text.removeprefix(processor.tokenizer.bos_token).split("<image>")',
            'inputs = processor(text=[[before, image, after]], return_tensors="pt")',
        ]
    if scores:
        return "\n".join([*lines, "print(model(**inputs).logits[0, 0].item())"])
    lines += [
        "output = model.generate(**inputs, max_new_tokens=64)",
        'print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
