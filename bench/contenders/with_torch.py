from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.feeds import Feed
from bench.job import Build, Job, Run, Unavailable

_CALLS_BEFORE_CAPTURE = 3


def contender(
    job: Job, *, mode: str | None = None, captured: bool = False, attention: str | None = None
) -> Build:
    if captured and not job.on_gpu:
        raise Unavailable("needs a GPU")
    if not job.module.exists():
        raise Unavailable("the model exists only as an ONNX file")
    _configure(job)
    device = "cuda" if job.on_gpu else "cpu"
    inputs = [torch.from_numpy(x).to(device) for x in job.feed.values()]
    # Unpickling imports the model's code, so it comes before the clock starts. This file is ours.
    module = _with_batch_norms_folded(torch.load(job.module, weights_only=False))

    def build() -> Run:
        dtype = getattr(torch, job.precision)
        model = module.to(device, dtype, memory_format=torch.channels_last)
        if mode is not None:
            for tensor in inputs:
                torch._dynamo.mark_static_address(tensor)
            model = torch.compile(model, mode=mode, dynamic=False)
        call: Callable[[], Any] = partial(model, *inputs)
        if captured:
            with sdpa_kernel(getattr(SDPBackend, attention)) if attention else nullcontext():
                call = _captured(call)

        def results() -> Feed:
            arrays = [x.float().cpu().numpy() for x in call()]
            return dict(zip(job.outputs, arrays, strict=True))

        wait = torch.cuda.current_stream().synchronize if job.on_gpu else None
        return Run(call, wait, results, keeps=(model, inputs))

    return build


def _configure(job: Job) -> None:
    import torch._inductor.config

    torch.compiler.reset()
    torch.cuda.empty_cache()
    torch.set_grad_enabled(False)
    torch.set_num_threads(job.threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch._inductor.config.freezing = True


def _with_batch_norms_folded(module: Any) -> Any:
    """In these networks, a norm that is declared after a convolution also runs after it."""
    for parent in list(module.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                setattr(parent, first, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, torch.nn.Identity())
    return module


def _captured(call: Callable[[], Any]) -> Callable[[], Any]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_CALLS_BEFORE_CAPTURE):
            call()
    with torch.cuda.graph(graph, stream=stream):
        outputs = call()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay
