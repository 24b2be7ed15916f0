"""LLVM text to object code, and object code into this process."""

from __future__ import annotations

import itertools
import weakref
from functools import cached_property, lru_cache
from typing import Any

from jitnn.devices.base import Compiler
from jitnn.devices.cpu_host import host, llvm
from jitnn.devices.cpu_loader import Code, load
from jitnn.ir.locks import Lock
from jitnn.ir.target import CpuTarget

# llvmlite runs one call at a time anyway. Holding this across a fork keeps its state whole.
_LOCK = Lock().held_across_forks()
_LIBRARY_NUMBERS = itertools.count()
_LIBRARIES_PER_LINKER = 32


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps some memory for each library it ever had, so it is replaced now and then."""
    return llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class LlvmCompiler(Compiler):
    """Runs LLVM's back end alone: the generator's text is already vectorised and hoisted."""

    suffixes = (".ll", ".o")

    def __init__(self, target: CpuTarget) -> None:
        self.target = target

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

    @cached_property
    def _machine(self) -> Any:
        return (
            llvm()
            .Target.from_triple(self.target.triple)
            .create_target_machine(
                self.target.cpu, self._features, opt=2, reloc="pic", codemodel="small"
            )
        )

    def compile(self, source: str, *, has_variables: bool = False) -> bytes:
        """`has_variables` says that the text keeps values on the stack, not in registers."""
        with _LOCK:
            header = (  # On the first line, so that errors have the source's line numbers.
                f'target datalayout = "{self._machine.target_data}" '
                f'target triple = "{self.target.triple}" '
            )
            with (
                llvm().create_context() as context,
                llvm().parse_assembly(header + source, context) as module,
            ):
                module.verify()
                if has_variables:
                    passes = llvm().create_new_module_pass_manager()
                    passes.add_sroa_pass()
                    passes.add_simplify_cfg_pass()
                    tuning = llvm().create_pipeline_tuning_options()
                    passes.run(module, llvm().create_pass_builder(self._machine, tuning))
                return bytes(self._machine.emit_object(module))

    def compile_edited(self, source: str) -> bytes:
        from jitnn.devices.cpu_isolation import compile_apart

        return compile_apart(self.target, source)


def _unload(library: Any, linker: Any) -> None:
    """Holding the linker until now keeps the garbage collector from closing it first."""
    with _LOCK:
        library.close()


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
    weakref.finalize(code, _unload, library, linker).atexit = False
    return code
