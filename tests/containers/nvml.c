/* A stand-in for NVIDIA's management library, with three GPUs whose minor numbers run backwards.
 *
 * With -DMINIMAL it has only what lists them. Otherwise it obeys these files in $NVML_STATE, where
 * N is the number in a GPU's UUID:
 *
 *   N.absent   not listed          N.lost   its handle fails     N.hung   its handle never comes
 *   N.mig      in MIG mode         N.reset  awaits a reset       N.ecc    has memory errors
 *   N.minor    holds its minor     broken   NVML cannot start    crash    NVML crashes
 *   N.name     holds its name      N.memory its MiB              N.used   the MiB that are used
 *   N.busy     holds its utilization. Without one of these four, the call is not supported
 *   xids       lines "N XID", each sent to those who are listening when it is added
 *
 * It adds the caller's pid to N.listeners when that registers for the GPU's events.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { INVALID = 2, UNSUPPORTED = 3, TIMEOUT = 10, LOST = 15, MISMATCH = 18, XID_EVENT = 8 };

static FILE *state(int gpu, const char *name, const char *mode) {
    char path[4096], *directory = getenv("NVML_STATE");
    if (!directory) return NULL;
    if (gpu < 0) snprintf(path, sizeof path, "%s/%s", directory, name);
    else snprintf(path, sizeof path, "%s/%d.%s", directory, gpu, name);
    return fopen(path, mode);
}

static int is(int gpu, const char *name) {
    FILE *file = state(gpu, name, "r");
    if (file) fclose(file);
    return file != NULL;
}

/* A handle is one more than N. */
int nvmlInitWithFlags(unsigned flags) {
    if (is(-1, "crash")) _exit(139);
    return is(-1, "broken") ? MISMATCH : 0;
}

int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 3 - is(0, "absent") - is(1, "absent") - is(2, "absent");
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    for (int gpu = 2; gpu >= 0; gpu--) {
        if (is(gpu, "absent") || index--) continue;
        while (is(gpu, "hung")) usleep(50000);
        *handle = gpu + 1;
        return is(gpu, "lost") ? LOST : 0;
    }
    return INVALID;
}

int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) {
    FILE *file = state(handle - 1, "minor", "r");
    if (!file || fscanf(file, "%u", minor) != 1) *minor = handle - 1;
    if (file) fclose(file);
    return 0;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", handle - 1);
    return is(handle - 1, "lost") ? LOST : 0;
}

#ifndef MINIMAL
struct field { unsigned id, scope; long long at, latency; unsigned type, status; long value; };
struct event { long handle; unsigned long long type, data; unsigned gpu_instance, instance; };

enum { RESERVED_MIB = 500 };

static long heard;
static int registered[3];

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "580.65.06");
    return 0;
}

static long long number(long handle, const char *name) {
    long long value = -1;
    FILE *file = state(handle - 1, name, "r");
    if (file && fscanf(file, "%lld", &value) != 1) value = -1;
    if (file) fclose(file);
    return value;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    FILE *file = state(handle - 1, "name", "r");
    if (!file) return UNSUPPORTED;
    name[fread(name, 1, size - 1, file)] = 0;
    fclose(file);
    return 0;
}

/* Total, free and used. As in the real one, the last has what the driver reserves. */
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *bytes) {
    long long total = number(handle, "memory"), used = number(handle, "used");
    if (total < 0) return UNSUPPORTED;
    bytes[0] = total << 20;
    bytes[2] = ((used < 0 ? 0 : used) + RESERVED_MIB) << 20;
    bytes[1] = bytes[0] - bytes[2];
    return 0;
}

/* A version, and then total, reserved, free and used. */
int nvmlDeviceGetMemoryInfo_v2(long handle, unsigned long long *bytes) {
    unsigned long long old[3];
    if (nvmlDeviceGetMemoryInfo(handle, old)) return UNSUPPORTED;
    bytes[1] = old[0], bytes[2] = RESERVED_MIB << 20, bytes[3] = old[1];
    bytes[4] = old[2] - bytes[2];
    return 0;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *percents) {
    long long busy = number(handle, "busy");
    percents[0] = percents[1] = busy;
    return busy < 0 ? UNSUPPORTED : 0;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = is(handle - 1, "mig");
    return 0;
}

int nvmlDeviceGetTotalEccErrors(long handle, int kind, int counter, unsigned long long *count) {
    *count = kind == 1 && counter == 0 && is(handle - 1, "ecc");
    return 0;
}

int nvmlDeviceGetFieldValues(long handle, int count, struct field *fields) {
    fields->status = fields->id == 230 ? 0 : INVALID;
    fields->value = is(handle - 1, "reset");
    return 0;
}

int nvmlEventSetCreate(long *set) {
    FILE *file = state(-1, "xids", "r");
    if (file) fseek(file, 0, SEEK_END), heard = ftell(file), fclose(file);
    *set = 1;
    return 0;
}

int nvmlDeviceRegisterEvents(long handle, unsigned long long types, long set) {
    FILE *file = state(handle - 1, "listeners", "a");
    registered[handle - 1] = types & XID_EVENT;
    if (file) fprintf(file, "%d\n", getpid()), fclose(file);
    return 0;
}

int nvmlEventSetWait_v2(long set, struct event *event, unsigned milliseconds) {
    FILE *file = state(-1, "xids", "r");
    int gpu, xid, found = 0;
    if (file) {
        fseek(file, heard, SEEK_SET);
        while (!found && fscanf(file, "%d %d", &gpu, &xid) == 2) {
            heard = ftell(file);
            found = registered[gpu];
        }
        fclose(file);
    }
    if (!found) return usleep(20000), TIMEOUT;
    *event = (struct event){gpu + 1, XID_EVENT, xid, -1, -1};
    return 0;
}
#endif
