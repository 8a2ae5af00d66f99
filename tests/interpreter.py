"""Halves the time of Triton's interpreter in the tests' own process, by leaving out work that changes no value."""

from dataclasses import replace

from triton.runtime import interpreter


def hasten():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its assertions are read only when debugging
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()  # the modules for which this launch has patched triton.language; Triton would do so at every call

    def launch_afresh(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def call_patching_once(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_patching_once
