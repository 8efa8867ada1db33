/* The link fails if the firmware needs more than these. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 128K
    RAM (rw)   : ORIGIN = 0x20000000, LENGTH = 16K
}
ENTRY(start)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : ALIGN(8) { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    .bss : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > RAM
    /* The heap holds only the buffers of stdio. */
    .heap_and_stack (NOLOAD) : ALIGN(8) { end = .; . += 5K; stack_top = .; } > RAM
    data_image = LOADADDR(.data);
}
