// Stands in for the kernel's xocl, dfl and intel-fpga drivers, inside a tool that preloads it.
// What they are given to load goes to the file $RECEIVED.
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// The requests without their sizes and directions, and where xocl's arguments have their parts.
enum { DFL_LOAD = 0xb680, INTEL_FPGA_LOAD = 0xb580, XOCL_LOAD = 0x6454, XOCL_RESET = 0x6455 };
enum { XCLBIN_LENGTH = 304, XCLBIN_UUID = 416 };

struct reconfiguration {
    uint32_t argsz, flags, port, size;
    const char *bitstream;
};

struct axlf {
    const unsigned char *xclbin;
    int kernels_size;
    const char *kernels;
    uint32_t scheduler[2], forced;
};

static void receive(const void *bytes, size_t size) {
    FILE *file = fopen(getenv("RECEIVED"), "w");
    fwrite(bytes, 1, size, file);
    fclose(file);
}

// Shows the UUID of the card's xclbin. Returns whether it is another than before.
static int show(const unsigned char *uuid) {
    char old[33] = "", new[33];
    for (int at = 0; at < 16; at++) sprintf(new + 2 * at, "%02x", uuid[at]);
    FILE *file = fopen("/sys/bus/pci/devices/0000:3b:00.1/xclbinuuid", "r+");
    fscanf(file, "%8c-%4c-%4c-%4c-%12c", old, old + 8, old + 12, old + 16, old + 20);
    rewind(file);
    fprintf(file, "%.8s-%.4s-%.4s-%.4s-%.12s\n", new, new + 8, new + 12, new + 16, new + 20);
    fclose(file);
    return strcmp(old, new) != 0;
}

int ioctl(int fd, unsigned long request, void *argument) {
    const struct reconfiguration *port = argument;
    const struct axlf *card = argument;
    unsigned code = request & 0xffff, driver = code >> 8;
    if (driver != 0xb6 && driver != 0xb5 && driver != 0x64) {
        return syscall(SYS_ioctl, fd, request, argument);
    }
    int loads = code == DFL_LOAD || code == INTEL_FPGA_LOAD || code == XOCL_LOAD;
    if ((loads || code == XOCL_RESET) && strcmp(getenv("WILL"), "fail") == 0) {
        errno = EBUSY;
        return -1;
    }
    if (code == XOCL_RESET) {
        show((unsigned char[16]){0});
    } else if (code == XOCL_LOAD) {
        if (show(card->xclbin + XCLBIN_UUID) || card->forced) {
            receive(card->xclbin, *(const uint64_t *)(card->xclbin + XCLBIN_LENGTH));
        }
    } else if (loads) {
        receive(port->bitstream, port->size);
    }
    return 0;
}
