"""Link C code for a Cortex-M0+, measure its flash size and run it in QEMU."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

COMPILER_COMMAND = [
    "arm-none-eabi-gcc",
    "-mcpu=cortex-m0plus",
    "-mthumb",
    "-Os",
    "-ffunction-sections",
    "-fdata-sections",
    "-nostartfiles",
    "--specs=nano.specs",
    "-Wl,--gc-sections",
]
QEMU_COMMAND = ["qemu-system-arm", "-M", "microbit", "-display", "none", "-semihosting", "-kernel"]
C_TYPES = {"i": "int32_t", "f": "float"}  # The keys are NumPy dtype kinds.
LINKER_SCRIPT = """
MEMORY { flash : ORIGIN = 0, LENGTH = 16M  ram : ORIGIN = 0x20000000, LENGTH = 16K }
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .data : { *(.data*) } > ram  /* QEMU loads .data into RAM, so no start-up code copies it. */
    .bss : { *(.bss*) } > ram
}
"""
# The harness writes the outputs to a file on the host through semihosting. Then it writes the
# depth to which the predictions overwrote a pattern on the stack.
HARNESS_TEMPLATE = """
#include <stdint.h>
void evowire_predict(const %(c_type)s *inputs, %(c_type)s *outputs);
static const uint32_t rows[][%(input_count)d] = {%(rows)s};
static inline __attribute__((always_inline)) int call_host(int request, const void *arguments)
{
    register int r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}
void run_harness(void)
{
    %(c_type)s outputs[%(output_count)d];
    uint32_t open_arguments[] = {(uint32_t)"outputs", 5, 7};
    uint32_t write_arguments[] = {call_host(1, open_arguments), (uint32_t)outputs, sizeof outputs};
    volatile uint32_t *stack_pointer, *word, *const stack_limit = (uint32_t *)0x20000800;
    __asm__ volatile("mov %%0, sp" : "=r"(stack_pointer));
    for (word = stack_limit; word < stack_pointer; word++) *word = 0xa5c3a5c3;
    for (unsigned i = 0; i < sizeof rows / sizeof rows[0]; i++) {
        evowire_predict((const %(c_type)s *)rows[i], outputs);
        call_host(5, write_arguments);
    }
    for (word = stack_limit; word < stack_pointer && *word == 0xa5c3a5c3; word++) continue;
    uint32_t stack_bytes = 4 * (uint32_t)(stack_pointer - word);
    write_arguments[1] = (uint32_t)&stack_bytes;
    write_arguments[2] = sizeof stack_bytes;
    call_host(5, write_arguments);
    call_host(0x18, (void *)0x20026);
}
__attribute__((section(".vectors")))
const void *const vectors[] = {(void *)0x20004000, run_harness};
"""


class Emulation(NamedTuple):
    outputs: np.ndarray  # shape (rows, outputs)
    instruction_count: float  # the mean for one prediction
    stack_bytes: int


def _link_image(build_directory, *arguments):
    (build_directory / "layout.ld").write_text(LINKER_SCRIPT)
    command = [*COMPILER_COMMAND, "-T", "layout.ld", *map(str, arguments), "-lm", "-o", "image.elf"]
    subprocess.run(command, cwd=build_directory, check=True)


def measure_flash_bytes(source_path, *compiler_flags):
    """Return the flash bytes of `evowire_predict`, including all code and data that it uses."""
    with tempfile.TemporaryDirectory() as directory_name:
        build_directory = Path(directory_name)
        _link_image(build_directory, source_path, *compiler_flags, "-Wl,-e,evowire_predict")
        size_output = subprocess.check_output(
            ["arm-none-eabi-size", build_directory / "image.elf"], text=True
        )
    text_bytes, data_bytes = map(int, size_output.split()[6:8])
    return text_bytes + data_bytes


def run_in_emulator(source_path, inputs, output_count, *compiler_flags):
    """Run `evowire_predict` in QEMU on each row of `inputs`, which are int32 or float32."""
    row_initializers = []
    for row in inputs.reshape(len(inputs), -1).view(np.uint32):
        literals = ", ".join(f"{word}u" for word in row)
        row_initializers.append(f"{{{literals}}}")
    harness_code = HARNESS_TEMPLATE % {
        "c_type": C_TYPES[inputs.dtype.kind],
        "input_count": inputs[0].size,
        "output_count": output_count,
        "rows": ", ".join(row_initializers),
    }
    with tempfile.TemporaryDirectory() as directory_name:
        build_directory = Path(directory_name)
        (build_directory / "harness.c").write_text(harness_code)
        _link_image(
            build_directory, "harness.c", source_path, *compiler_flags, "-Wl,-e,run_harness"
        )
        # The log has one line per instruction, which ends with the name of its function.
        command = [*QEMU_COMMAND, "image.elf", "-singlestep", "-d", "exec,nochain", "-D", "log"]
        subprocess.run(command, cwd=build_directory, check=True, timeout=120)
        with (build_directory / "log").open() as log_file:
            instruction_count = sum(not line.endswith("run_harness\n") for line in log_file)
        words = np.fromfile(build_directory / "outputs", np.int32)
    outputs = words[:-1].view(inputs.dtype).reshape(-1, output_count)
    return Emulation(outputs, instruction_count / len(inputs), int(words[-1]))
