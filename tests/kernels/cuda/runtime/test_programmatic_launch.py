"""What programmatic launch assumes of CUDA, checked against NVIDIA's header and compiler."""

import subprocess

import pytest

from cudacnn.kernels.cuda.runtime import compiler, graphs, sass

pytest.importorskip("cuda.bindings.nvrtc")

# The unsuffixed symbols keep the signatures of CUDA 10, whatever cuda.h maps their names to.
SIGNATURES = {
    "cuStreamBeginCapture_v10010": "CUstream, CUstreamCaptureMode",
    "cuStreamEndCapture_v10000": "CUstream, CUgraph*",
    "cuGraphGetEdges_v10000": "CUgraph, CUgraphNode*, CUgraphNode*, size_t*",
    "cuGraphRemoveDependencies_v10000": "CUgraph, Nodes, Nodes, size_t",
    "cuGraphAddDependencies_v12030": "CUgraph, Nodes, Nodes, const CUgraphEdgeData*, size_t",
    "cuGraphInstantiateWithFlags_v11040": "CUgraphExec*, CUgraph, unsigned long long",
    "cuGraphLaunch_v10000": "CUgraphExec, CUstream",
}


def test_the_constants_and_signatures_are_those_of_cuda_h():
    from cuda.pathfinder import find_nvidia_header_directory

    facts = [
        f"CU_STREAM_CAPTURE_MODE_RELAXED == {graphs.RELAXED}",
        f"CU_KERNEL_NODE_ATTRIBUTE_PRIORITY == {graphs.PRIORITY}",
        f"CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY == {graphs.USE_NODE_PRIORITY}",
        "sizeof(CUkernelNodeAttrValue) == 64",
        f"__builtin_bit_cast(long, edge) == {int.from_bytes(graphs.PROGRAMMATIC, 'little')}",
        *(f"__is_same(PFN_{name}, CUresult (*)({types}))" for name, types in SIGNATURES.items()),
    ]
    source = """#include <cudaTypedefs.h>
        using Nodes = const CUgraphNode*;
        constexpr CUgraphEdgeData edge = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                          .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};"""
    source += "".join(f"static_assert({fact});\n" for fact in facts)
    headers = find_nvidia_header_directory("cudart")
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{headers}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_only_a_wait_before_every_access_and_branch_counts(tmp_path):
    bodies = {
        "first": "WAIT; y[threadIdx.x] = x[blockIdx.x];",
        "never": "*y = *x;",
        "load": "int v = *(volatile int*)x; WAIT; *y = v;",
        "read_only_load": 'int v; asm volatile("ld.global.nc.s32 %0, [%1];" : "=r"(v) : "l"(x));'
        "if (v) { WAIT; *y = v; }",
        "store": "*y = 1; WAIT; y[1] = *x;",
        "atomic": "atomicAdd(y, 1); WAIT;",
        "copy": "__shared__ uint4 s; cp_async(&s, x, true); WAIT; *y = s.x;",
        "some_exit": "if (threadIdx.x) return; WAIT; *y = *x;",
        "some_skip": "if (threadIdx.x) WAIT; *y = *x;",
    }
    kernels = (
        f'extern "C" __global__ void {name}(const int* __restrict__ x, int* y) {{ {body} }}\n'
        for name, body in bodies.items()
    )
    (file := tmp_path / "k.cu").write_text('#include "common/ptx.cuh"\n' + "".join(kernels))
    variant = compiler.Variant(str(file), "#define WAIT wait_for_predecessors()\n")
    cubin, _ = compiler.run_nvrtc(variant, 90)
    assert [name for name in bodies if sass.waits_first(cubin, name)] == ["first"]
