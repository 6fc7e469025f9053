// Stands in for NVML, with what NVIDIA's toolkit asks of it. It has one card, the tests' first.
#include <string.h>

enum { NOT_SUPPORTED = 3 };

static int text(char *to, const char *from) { return !strcpy(to, from); }
static int number(int *to, int from) { return *to = from, 0; }

int nvmlInit(void) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(void) { return "refused by the stand-in"; }
int nvmlSystemGetDriverVersion(char *to) { return text(to, VERSION); }
int nvmlSystemGetCudaDriverVersion(int *to) { return number(to, 13000); }
int nvmlDeviceGetCount(int *to) { return number(to, 1); }
int nvmlDeviceGetHandleByIndex(int index, void **to) { return *to = to, 0; }
int nvmlDeviceGetHandleByUUID(char *uuid, void **to) { return *to = to, 0; }
int nvmlDeviceGetIndex(void *card, int *to) { return number(to, 0); }
int nvmlDeviceGetMinorNumber(void *card, int *to) { return number(to, 0); }
int nvmlDeviceGetName(void *card, char *to) { return text(to, "NVIDIA A100"); }
int nvmlDeviceGetUUID(void *card, char *to) { return text(to, "GPU-00000000-1111-2222-3333-444444444444"); }
// The address follows a shorter form of it, and five numbers.
int nvmlDeviceGetPciInfo(void *card, char *to) { return text(to + 36, "00000000:1A:00.0"); }
int nvmlDeviceIsMigDeviceHandle(void *card, int *to) { return number(to, 0); }
int nvmlDeviceGetMigMode(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(void *card, int *to) { return number(to, 0); }
int nvmlDeviceGetAddressingMode(void) { return NOT_SUPPORTED; }
