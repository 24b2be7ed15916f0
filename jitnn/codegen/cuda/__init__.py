"""Loop kernels to CUDA C++."""

from __future__ import annotations

from jitnn.codegen.cuda.attention import attention_choices, generate_attention
from jitnn.codegen.cuda.chain import chain_choices, gains_by_chaining
from jitnn.codegen.cuda.choices import Choices
from jitnn.codegen.cuda.copies import divide_product
from jitnn.codegen.cuda.dot_products import dot_product
from jitnn.codegen.cuda.long_rows import divide_rows
from jitnn.codegen.cuda.matmul import (
    can_add,
    generate_matmul,
    has_few_rows,
    matmul_choices,
)
from jitnn.codegen.cuda.pointwise import generate_map, generate_serial
from jitnn.codegen.cuda.products import weight_layout
from jitnn.codegen.cuda.projected_attention import gains_by_joining, projected_choices
from jitnn.codegen.cuda.rows import generate_rows
from jitnn.ir.dtypes import DType
from jitnn.ir.kernel import (
    AttentionKernel,
    ChainKernel,
    Generator,
    Kernel,
    MapKernel,
    MatmulKernel,
    MatmulSumKernel,
    Program,
    ProjectedAttentionKernel,
    RowKernel,
    SerialKernel,
    WeightLayout,
)
from jitnn.ir.scalar import Reduce
from jitnn.ir.target import GpuTarget


class CudaGenerator(Generator):
    def __init__(self, target: GpuTarget) -> None:
        self.target = target

    def weight_layout(self, dtype: DType, columns: int, depth: int, channels: int) -> WeightLayout:
        return weight_layout(dtype, depth)

    def generate(self, kernel: Kernel, name: str) -> Program:
        match kernel:
            case MapKernel():
                return generate_map(kernel, name, self.target)
            case RowKernel():
                return generate_rows(kernel, name, self.target)
            case SerialKernel():
                return generate_serial(kernel, name, self.target)
            case MatmulKernel():
                return generate_matmul(kernel, name, self.target)
            case ChainKernel():
                return chain_choices(kernel, self.target).write_first(name)
            case ProjectedAttentionKernel():
                return projected_choices(kernel, self.target).write_first(name)
        assert isinstance(kernel, AttentionKernel)
        return generate_attention(kernel, name, self.target)

    def fits_on_chip(self, chain: ChainKernel) -> bool:
        return gains_by_chaining(chain, self.target)

    def can_add(self, kernel: MatmulSumKernel) -> bool:
        return can_add(kernel, self.target)

    def gains_by_joining(self, kernel: ProjectedAttentionKernel) -> bool:
        return gains_by_joining(kernel, self.target)

    def dot_product(self, kernel: MatmulKernel) -> Reduce | None:
        return dot_product(kernel) if has_few_rows(kernel) else None

    def divide(self, kernel: Kernel) -> list[Kernel]:
        if isinstance(kernel, MatmulKernel):
            return divide_product(kernel, self.target)
        return divide_rows(kernel, self.target) if isinstance(kernel, RowKernel) else [kernel]

    def choices(self, kernel: Kernel) -> Choices | None:
        """For a kernel that can be tuned. Its first schedule is the one that `generate` uses."""
        if isinstance(kernel, ProjectedAttentionKernel):
            return projected_choices(kernel, self.target)
        if isinstance(kernel, AttentionKernel):
            return attention_choices(kernel, self.target)
        if isinstance(kernel, ChainKernel):
            return chain_choices(kernel, self.target)
        return matmul_choices(kernel, self.target) if isinstance(kernel, MatmulKernel) else None
