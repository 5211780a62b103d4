/* The part of NVML from which vLLM learns that it has eight GPUs. The compiler is given NAME and MAJOR. */
#include <string.h>

typedef struct { unsigned long long total, free, used; } Memory;

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 8; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = (void *)1; return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { strcpy(name, NAME); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) { *major = MAJOR; *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(void *handle, Memory *memory) { *memory = (Memory){80ULL << 30, 80ULL << 30, 0}; return 0; }
