"""LLVM text to object code, and object code into this process."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import Any

from jitnn.devices.base import Compiler
from jitnn.devices.cpu_host import host, llvm
from jitnn.devices.cpu_loader import Code, load
from jitnn.ir.locks import Lock
from jitnn.ir.target import CpuTarget

# llvmlite runs one call at a time anyway. Holding this across a fork keeps its state whole.
_LOCK = Lock().held_across_forks()
_EMITTERS = itertools.cycle([Lock().held_across_forks() for _ in range(16)])
"""One is held while a module's code is emitted. A fork takes them all, before `_LOCK`."""
_LIBRARY_NUMBERS = itertools.count()
_LIBRARIES_PER_LINKER = 32


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps some memory for each library it ever had, so it is replaced now and then."""
    return llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _emit_object(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object`, but outside the lock that llvmlite takes for every call.

    LLVM is thread-safe between contexts and machines of their own, and this is most of its time.
    """
    ffi = llvm().ffi
    with ffi.OutputString() as error:
        with next(_EMITTERS):
            buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    with _LOCK:
        try:
            start = ffi.lib.LLVMPY_GetBufferStart(buffer)
            return ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(buffer))
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


class LlvmCompiler(Compiler):
    """Runs LLVM's back end alone: the generator's text is already vectorised and hoisted."""

    suffixes = (".ll", ".o")

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self._idle_machines: list[Any] = []

    @cached_property
    def _features(self) -> str:
        # A processor's name implies features that a virtual machine may have turned off.
        absent = host().absent if self.target.cpu == host().cpu != "generic" else ()
        flags = [f"-{name}" for name in sorted(absent)]
        return ",".join(flags + [f"+{name}" for name in sorted(self.target.features)])

    @cached_property
    def identity(self) -> str:
        version = host().llvm_version
        return f"llvm {version} {self.target.triple} {self.target.cpu} {self._features}"

    def new_machine(self) -> Any:
        return (
            llvm()
            .Target.from_triple(self.target.triple)
            .create_target_machine(
                self.target.cpu, self._features, opt=2, reloc="pic", codemodel="small"
            )
        )

    def compile(self, source: str, *, has_variables: bool = False) -> bytes:
        """`has_variables` says that the text keeps values on the stack, not in registers."""
        with ExitStack() as stack:
            with _LOCK:
                machine = self._idle_machines.pop() if self._idle_machines else self.new_machine()
                header = (  # On the first line, so that errors have the source's line numbers.
                    f'target datalayout = "{machine.target_data}" '
                    f'target triple = "{self.target.triple}" '
                )
                stack.callback(_close, context := llvm().create_context())
                stack.callback(_close, module := llvm().parse_assembly(header + source, context))
                module.verify()
                if has_variables:
                    passes = llvm().create_new_module_pass_manager()
                    passes.add_sroa_pass()
                    passes.add_simplify_cfg_pass()
                    tuning = llvm().create_pipeline_tuning_options()
                    passes.run(module, llvm().create_pass_builder(machine, tuning))
            binary = _emit_object(machine, module)
        self._idle_machines.append(machine)
        return binary

    def compile_edited(self, source: str) -> bytes:
        from jitnn.devices.cpu_isolation import compile_apart

        return compile_apart(self.target, source)


def _close(resource: Any, owner: Any = None) -> None:
    """Holding its owner until now keeps the garbage collector from closing that first."""
    with _LOCK:
        resource.close()


def link(binary: bytes, *names: str) -> Code:
    if (loaded := load(binary, names)) is not None:
        return loaded
    builder = llvm().JITLibraryBuilder().add_object_img(binary).add_current_process()
    for name in names:
        builder.export_symbol(name)
    with _LOCK:
        number = next(_LIBRARY_NUMBERS)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        library = builder.link(linker, f"jitnn{number}")
    code = Code({name: library[name] for name in names})
    weakref.finalize(code, _close, library, linker).atexit = False
    return code
