"""Compile every Triton kernel for a compute capability, at the pipelines' launch sizes.

It runs as a separate process, because a process that interprets Triton cannot also compile it.
"""

import sys

import torch
import triton
from meta_steps import build_meta_steps
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from usip_core.ops.dispatch import enable_fixed_shapes

sources = {}


def record_launch(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, **keywords):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    # As at run time, Triton specializes every integer argument that equals 1.
    constants = {
        p.name: values[p.name]
        for p in kernel.params
        if p.is_constexpr or (type(values[p.name]) is int and values[p.name] == 1)
    }
    signature = {n: "constexpr" if n in constants else mangle_type(values[n]) for n in values}
    key = kernel.__name__, *signature.values(), *constants.values()
    sources[key] = (
        ASTSource(kernel, signature, constants),
        {"num_warps": num_warps, "num_stages": num_stages},
    )


JITFunction.run = record_launch
with torch.inference_mode(), enable_fixed_shapes():
    for step in build_meta_steps().values():
        step()

compute_capability = int(sys.argv[1])
for source, options in sources.values():
    compiled = triton.compile(source, GPUTarget("cuda", compute_capability, 32), options)
    print(compiled.name, compute_capability, len(compiled.asm["cubin"]))
