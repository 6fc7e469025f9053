// Stands in for the kernel's side of /dev/kfd, so that AMD's ROCr starts on a made-up topology.
// Every call succeeds, and each GPU that sysfs lists gets address ranges.
#include <linux/kfd_ioctl.h>
#include <stdio.h>

static unsigned gpu_id(int node) {
    char path[80];
    unsigned id = 0;
    snprintf(path, sizeof path, "/sys/class/kfd/kfd/topology/nodes/%d/gpu_id", node);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%u", &id) != 1) id = 0;
        fclose(file);
    }
    return id;
}

int ioctl(int fd, unsigned long request, void *argument) {
    static unsigned events;
    (void)fd;
    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE) return -1;
    if (request == AMDKFD_IOC_GET_VERSION) {
        *(struct kfd_ioctl_get_version_args *)argument = (struct kfd_ioctl_get_version_args){1, 11};
    } else if (request == AMDKFD_IOC_GET_CLOCK_COUNTERS) {
        ((struct kfd_ioctl_get_clock_counters_args *)argument)->system_clock_freq = 1000000000;
    } else if (request == AMDKFD_IOC_CREATE_EVENT) {
        struct kfd_ioctl_create_event_args *event = argument;
        event->event_id = event->event_slot_index = ++events;
    } else if (request == AMDKFD_IOC_ALLOC_MEMORY_OF_GPU) {
        struct kfd_ioctl_alloc_memory_of_gpu_args *memory = argument;
        memory->handle = memory->va_addr;
        memory->mmap_offset = 0;
    } else if (request == AMDKFD_IOC_GET_PROCESS_APERTURES_NEW) {
        struct kfd_ioctl_get_process_apertures_new_args *list = argument;
        struct kfd_process_device_apertures *ranges = (void *)list->kfd_process_device_apertures_ptr;
        unsigned count = 0;
        for (int node = 1; gpu_id(node) && count < list->num_of_nodes; node++) {
            ranges[count++] = (struct kfd_process_device_apertures){
                .gpu_id = gpu_id(node),
                .lds_base = 1ULL << 48, .lds_limit = (1ULL << 48) + 0xffffffff,
                .scratch_base = 2ULL << 48, .scratch_limit = (2ULL << 48) + 0xffffffff,
                .gpuvm_base = 1 << 24, .gpuvm_limit = (1ULL << 47) - 1,
            };
        }
        list->num_of_nodes = count;
    }
    return 0;
}
