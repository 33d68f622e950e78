"""`recording_worker` for the online stages. It also tries the fullest micro-batch, as a run on a GPU does, and keeps
each rank's samples and the weights that were whole whenever a layer ran while sampling.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from torch.distributed.tensor import DTensor

from alignment.models.layers import decoder_layers
from alignment.runs import Run
from alignment.training import probe, ranks
from alignment.training.beginning import Beginning
from alignment.training.online_trainer import OnlineTrainer
from tests import recording_worker

own_sample, own_check = OnlineTrainer.sample, Beginning._check_path


def is_whole(layer):
    largest = max(layer.parameters(), key=lambda each: getattr(each, "ds_numel", each.numel()))
    return largest.numel() > 0 and not isinstance(largest, DTensor)


def record(run):
    seen = {"samples": [], "whole": 0, "stray": 0}

    def sample(self, step, rows):
        layers = decoder_layers(self.model).values()
        # A separate value model's table and layers should never be whole here.
        value = getattr(getattr(self, "value", None), "backbone", None)
        others = [value.get_input_embeddings(), *decoder_layers(value).values()] if value else []

        def count(*_):
            seen["whole"] = max(seen["whole"], sum(map(is_whole, layers)))
            seen["stray"] += sum(map(is_whole, others))

        hooks = [layer.register_forward_hook(count) for layer in layers]
        samples = own_sample(self, step, rows)
        for hook in hooks:
            hook.remove()
        seen["samples"].append([(list(each.prompt), each.ids) for each in samples])
        seen["stray"] += sum(map(is_whole, layers))
        return samples

    def check(self):
        own_check(self)
        if ranks.world_size() > 1:
            probe.try_worst_case(self.trainer)

    with mock.patch.object(OnlineTrainer, "sample", sample), mock.patch.object(Beginning, "_check_path", check):
        recording_worker.record(run)
    (run.folder / f"seen-{ranks.rank()}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    for folder in (Path(sys.argv[1]) / "runs.txt").read_text().splitlines():
        record(Run(folder))
    os._exit(0)  # gloo sometimes aborts a rank as its interpreter shuts down.
