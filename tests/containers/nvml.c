/* A stand-in for NVIDIA's management library, with three GPUs whose minor numbers run backwards. */
#include <stdio.h>

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) { *minor = 3 - handle; return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", 3 - handle);
    return 0;
}
