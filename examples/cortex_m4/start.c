/* What a Cortex-M runs after a reset. Files and the console are the host's, through semihosting. */
#include <stdlib.h>
#include <string.h>

extern char stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];
void initialise_monitor_handles(void);
int main(void);

void start(void)
{
    memcpy(data_start, data_image, (size_t)(data_end - data_start));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    initialise_monitor_handles();
    exit(main());
}

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*interrupt)(void), (*fault)(void);
} vectors = {stack_top, start, abort, abort};
