/* A stand-in for libnvidia-ml.so.1 with two cards and one MIG instance. nvml_stand_in.py builds and scripts it.
 * Structures and codes follow NVML's interface. A read of the SM clock opens a new numbered state. */
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { CARDS = 2, MIG = 2, MOST_RULES = 4096 };

typedef struct { const char *uuid, *name; long long states, metered_at_ms; double millijoules; } Device;
typedef struct { int card; char quantity[32]; long long first, last, value; int error; } Rule;
typedef struct {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type, status;
    union { double real; unsigned narrow; unsigned long long wide; } value;
} Field;
typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;

static Device devices[] = {
    {"GPU-aaaaaaaa-0000-0000-0000-000000000000", "Stand-in A", 0, 0, 0},
    {"GPU-bbbbbbbb-0000-0000-0000-000000000000", "Stand-in B", 0, 0, 0},
    {"MIG-cccccccc-0000-0000-0000-000000000000", "Stand-in A MIG 1g.10gb", 0, 0, 0}, /* a part of the first */
};
static Rule rules[MOST_RULES];
static int rule_count, users;

int stand_in_rule(int card, const char *quantity, long long first, long long last, long long value, int error) {
    if (rule_count == MOST_RULES) return INSUFFICIENT_SIZE;
    Rule *rule = &rules[rule_count++];
    *rule = (Rule){card, "", first, last, value, error};
    snprintf(rule->quantity, sizeof rule->quantity, "%s", quantity);
    return SUCCESS;
}
int stand_in_states(int card) { return devices[card].states; }
int stand_in_users(void) { return users; }

/* The newest rule that covers the device's current state. The MIG instance has few, like a real one. */
static int lookup(Device *device, const char *quantity, long long *value) {
    for (int i = rule_count - 1; i >= 0; i--) {
        Rule *rule = &rules[i];
        if (&devices[rule->card] == device && !strcmp(rule->quantity, quantity) && rule->first <= device->states &&
            device->states <= rule->last) {
            *value = rule->value;
            return rule->error;
        }
    }
    return NOT_SUPPORTED;
}
static int wide(Device *device, const char *quantity, long long *out) {
    return users ? lookup(device, quantity, out) : UNINITIALIZED;
}
static int narrow(Device *device, const char *quantity, unsigned *out) {
    long long value = 0;
    int status = wide(device, quantity, &value);
    *out = value;
    return status;
}
static int text(const char *value, char *out, unsigned size) {
    snprintf(out, size, "%s", value);
    return users ? SUCCESS : UNINITIALIZED;
}
static long long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

int nvmlInitWithFlags(unsigned flags) {
    long long unused;
    int status = lookup(&devices[1], "init", &unused);
    if (status == SUCCESS) users++;
    return status;
}
int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "Scripted error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text("999.1", out, size); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    if (index >= CARDS) return INVALID_ARGUMENT;
    *out = &devices[index];
    return SUCCESS;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    long long partitioned = 0, unused;
    lookup(&devices[0], "mig_enabled", &partitioned);
    for (int i = 0; i < CARDS + partitioned; i++)
        if (!strcmp(uuid, devices[i].uuid)) return *out = &devices[i], wide(*out, "handle", &unused);
    return NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *instance, Device **out) {
    *out = &devices[0];
    return instance == &devices[MIG] ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(Device *device, char *out, unsigned size) {
    long long garbled = 0;
    lookup(device, "garbled_name", &garbled);
    return text(garbled ? "\xf8\x95" : device->name, out, size);
}
int nvmlDeviceGetUUID(Device *device, char *out, unsigned size) { return text(device->uuid, out, size); }
int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    int status = narrow(device, "mig_enabled", current);
    *pending = !*current;
    return status;
}
int nvmlDeviceGetMemoryInfo(Device *device, long long *memory) { return wide(device, "memory_bytes", &memory[0]); }
int nvmlDeviceGetMaxClockInfo(Device *device, unsigned clock, unsigned *out) {
    return narrow(device, clock == 1 ? "max_sm_clock_mhz" : clock == 2 ? "max_memory_clock_mhz" : "", out);
}

int nvmlDeviceGetClockInfo(Device *device, unsigned clock, unsigned *out) {
    if (clock == 1) device->states++;
    return narrow(device, clock == 1 ? "sm_clock_mhz" : clock == 2 ? "memory_clock_mhz" : "", out);
}
int nvmlDeviceGetCurrentClocksEventReasons(Device *device, long long *out) {
    return wide(device, "clock_event_reasons", out);
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, long long *out) {
    return wide(device, "clock_event_reasons", out);
}
int nvmlDeviceGetViolationStatus(Device *device, unsigned policy, long long *times) {
    times[0] = now_ms() * 1000;
    return wide(device, policy == 1 ? "thermal_throttled_ns" : "", &times[1]);
}
int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->value.wide = ~0ULL; /* reading the wrong member, or a failed field, gives nonsense */
        if (field->id == 74) {
            field->type = 3;
            field->status = wide(device, "power_capped_ns", (long long *)&field->value.wide);
        } else {
            field->type = 1;
            field->status = narrow(device, field->id == 186 ? "instant_power_mw" : "", &field->value.narrow);
        }
    }
    return SUCCESS;
}
int nvmlDeviceGetPowerUsage(Device *device, unsigned *out) { return narrow(device, "power_mw", out); }
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *out) { return narrow(device, "power_limit_mw", out); }
int nvmlDeviceGetPerformanceState(Device *device, unsigned *out) { return narrow(device, "performance_state", out); }
int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *out) {
    return narrow(device, "temperature_c", out);
}
int nvmlDeviceGetTemperatureV(Device *device, unsigned *version_sensor_temperature) {
    return narrow(device, "temperature_c", &version_sensor_temperature[2]);
}

/* "energy_mj" at the first read, plus "power_mw" over the time since, in steps of "energy_step_ms". */
int nvmlDeviceGetTotalEnergyConsumption(Device *device, long long *out) {
    long long power_mw = 0, step_ms = 1;
    int status = wide(device, "energy_mj", out);
    lookup(device, "power_mw", &power_mw);
    lookup(device, "energy_step_ms", &step_ms);
    long long now = now_ms() / step_ms * step_ms;
    if (device->metered_at_ms) device->millijoules += power_mw * (now - device->metered_at_ms) / 1000.0;
    device->metered_at_ms = now;
    *out += (long long)device->millijoules;
    return status;
}

static int processes(Device *device, unsigned *count, Process *out) {
    unsigned room = *count;
    int status = narrow(device, "processes", count);
    if (status != SUCCESS) return status;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = (Process){4000000 + i, 1 << 20, ~0U, ~0U}; /* a host's ids */
    return SUCCESS;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *out) {
    return processes(device, count, out);
}
int nvmlDeviceGetComputeRunningProcesses_v2(Device *device, unsigned *count, Process *out) {
    return processes(device, count, out);
}
