"""A worker whose second rank raises in the backward pass of the fused layers."""

import os
import sys

from alignment.models import speed
from alignment.running import worker

fuse_layers = speed.fuse_layers


def fail(gradient):
    raise RuntimeError("no kernel image")


def arm(layer, inputs, output):
    if output.requires_grad:
        output.register_hook(fail)


def fuse_badly(model):
    undo, hook = fuse_layers(model), model.model.layers[0].mlp.register_forward_hook(arm)
    return lambda: (hook.remove(), undo())


if __name__ == "__main__":
    if os.environ["RANK"] == "1":
        speed.fuse_layers = fuse_badly
    os._exit(worker.main(sys.argv[1]))
