# In the folder that holds net.c, net.h and frames.bin, run: make -f PATH/examples/cortex_m4/Makefile
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CFLAGS := -mcpu=cortex-m4 -mthumb -std=c99 -O2 -Wall -Wextra -Werror -pedantic -I.
LDFLAGS := --specs=nano.specs --specs=rdimon.specs -nostartfiles -T $(HERE)memory.ld -Wl,--gc-sections,--print-memory-usage

predictions.txt: firmware.elf frames.bin
	qemu-system-arm -machine mps2-an386 -display none -monitor none -serial none -semihosting -kernel $< > $@

firmware.elf: net.c $(HERE)main.c $(HERE)start.c net.h $(HERE)memory.ld
	arm-none-eabi-gcc $(CFLAGS) $(filter %.c,$^) $(LDFLAGS) -lm -o $@

.DELETE_ON_ERROR:
