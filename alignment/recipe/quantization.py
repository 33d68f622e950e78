"""How a run's base weights are quantized, given its method and what it starts from."""

from typing import Any

from alignment.errors import UserError
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe


def base_quantization(recipe: Recipe, origin: Origin, precision: str = "fp32") -> dict[str, Any] | None:
    """An earlier adapter was fitted to its base's rounding, so that rounding stays for as long as the chain does.

    It includes the precision that the weights were read in, since the scales are taken from those values.
    """
    if origin.config.get("quantization_config"):
        raise UserError(
            f"'{origin.base}' is stored already quantized. Start from its original weights, with method=qlora or int8."
        )
    wanted: dict[str, Any] | None = None
    if recipe.method_spec.bits == 4:
        wanted = {"bits": 4, "type": recipe.quant.type, "double": recipe.quant.double}
    elif recipe.method_spec.bits == 8:
        wanted = {"bits": 8}
    earlier = origin.quantization
    if wanted and earlier and any(earlier.get(key) != value for key, value in wanted.items()):
        same = "method=int8"
        if earlier["bits"] == 4:
            same = f"method=qlora quant.type={earlier['type']} quant.double={str(earlier['double']).lower()}"
        raise UserError(
            f"The starting adapter was trained with {same}, and another quantization would change its base. "
            f"Use {same}, or method=lora or full."
        )
    return earlier or (wanted and {**wanted, "precision": precision})
