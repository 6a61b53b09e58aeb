/* Sampling between operations misses their workspace, and PyTorch's profiler is slow and can have
 * only one user. So PyTorch's CPU allocator is redirected to functions that count. Where that
 * cannot be done, readings fall back to samples of the C library's heap. */
#include "ext/base/binding.h"

#include "base/hash.h"
#include "ext/base/heap.h"
#include "ext/base/redirect.h"
#include "os/os.h"

typedef struct allocation {
    void *data;
    size_t bytes;
    int64_t made_at; /* a reading of `summed_bytes` */
} allocation;

typedef struct heap_alarm {
    int64_t level_bytes;
    void (*ring)(void *context, size_t bytes);
    void *context;
} heap_alarm;

static struct {
    rc_mutex lock;
    allocation *table; /* open addressing; mapped, so that it is not part of any heap's count */
    size_t room, count;
    int64_t live_bytes, peak_bytes[HEAP_READERS];
    int64_t summed_bytes;    /* of all allocations so far */
    int64_t collected_bytes; /* freed by the GC or another thread; still counted for the engine */
    int64_t step_began_at;
    uintptr_t step_thread;
    heap_alarm alarm;
    bool installed, collecting;
} probe;

static size_t home_of(const void *data) { return rc_mix(0, (uintptr_t)data) & (probe.room - 1); }

static int64_t level_for(int reader) {
    return probe.live_bytes + (reader == HEAP_FOR_ENGINE ? probe.collected_bytes : 0);
}

static size_t find(const void *data) {
    size_t place = home_of(data);
    while (probe.table[place].data && probe.table[place].data != data)
        place = (place + 1) & (probe.room - 1);
    return place;
}

static bool grow_table(void) {
    allocation *old = probe.table;
    size_t old_room = probe.room;
    size_t room = old_room ? 2 * old_room : 4096;
    void *mapped = rc_os_allocate(room * sizeof *old);
    if (!mapped) return false;
    probe.table = mapped;
    probe.room = room;
    for (size_t i = 0; i < old_room; i++)
        if (old[i].data) probe.table[find(old[i].data)] = old[i];
    if (old) rc_os_free(old, old_room * sizeof *old);
    return true;
}

void heap_set_alarm(int64_t level_bytes, void (*ring)(void *context, size_t bytes), void *context) {
    rc_mutex_lock(&probe.lock);
    probe.alarm = (heap_alarm){level_bytes, ring, context};
    rc_mutex_unlock(&probe.lock);
}

static void ring_if_due(size_t bytes) {
    static _Thread_local bool is_ringing;
    rc_mutex_lock(&probe.lock);
    heap_alarm set = probe.alarm;
    bool is_due = set.ring && rc_this_thread() == probe.step_thread &&
                  level_for(HEAP_FOR_ENGINE) + (int64_t)bytes > set.level_bytes;
    rc_mutex_unlock(&probe.lock);
    if (!is_due || is_ringing) return;
    is_ringing = true;
    set.ring(set.context, bytes);
    is_ringing = false;
}

static void note_allocation(void *data, size_t bytes) {
    rc_mutex_lock(&probe.lock);
    if (2 * probe.count < probe.room || grow_table()) {
        allocation *entry = &probe.table[find(data)];
        probe.count += entry->data == NULL;
        probe.live_bytes += (int64_t)bytes - (int64_t)entry->bytes;
        probe.summed_bytes += (int64_t)bytes;
        *entry = (allocation){data, bytes, probe.summed_bytes};
        for (int reader = 0; reader < HEAP_READERS; reader++)
            probe.peak_bytes[reader] = RC_MAX(probe.peak_bytes[reader], level_for(reader));
    }
    rc_mutex_unlock(&probe.lock);
}

static void remove_at(size_t hole) {
    size_t mask = probe.room - 1;
    probe.live_bytes -= (int64_t)probe.table[hole].bytes;
    bool is_old = probe.table[hole].made_at <= probe.step_began_at;
    if (probe.collecting || (is_old && rc_this_thread() != probe.step_thread))
        probe.collected_bytes += (int64_t)probe.table[hole].bytes;
    probe.count--;
    for (size_t next = (hole + 1) & mask; probe.table[next].data; next = (next + 1) & mask) {
        if (((next - home_of(probe.table[next].data)) & mask) < ((next - hole) & mask)) continue;
        probe.table[hole] = probe.table[next];
        hole = next;
    }
    probe.table[hole] = (allocation){0};
}

static void note_release(void *data) {
    rc_mutex_lock(&probe.lock);
    if (data && probe.room) {
        size_t place = find(data);
        if (probe.table[place].data) remove_at(place);
    }
    rc_mutex_unlock(&probe.lock);
}

void heap_begin_step(void) {
    rc_mutex_lock(&probe.lock);
    probe.step_began_at = probe.summed_bytes;
    probe.step_thread = rc_this_thread();
    rc_mutex_unlock(&probe.lock);
}

static void lock_probe(void) { rc_mutex_lock(&probe.lock); }
static void unlock_probe(void) { rc_mutex_unlock(&probe.lock); }

bool heap_is_counted(void) { return probe.installed; }

recoup_memory heap_read(heap_reader reader) {
    rc_mutex_lock(&probe.lock);
    if (!probe.installed) {
        probe.live_bytes = rc_os_heap_bytes();
        for (int other = 0; other < HEAP_READERS; other++)
            probe.peak_bytes[other] = RC_MAX(probe.peak_bytes[other], probe.live_bytes);
    }
    recoup_memory memory = {level_for(reader), probe.peak_bytes[reader], probe.peak_bytes[reader]};
    probe.peak_bytes[reader] = memory.now_bytes;
    rc_mutex_unlock(&probe.lock);
    return memory;
}

static PyObject *install(PyObject *module, PyObject *args) {
    (void)module;
    static const heap_watcher watcher = {ring_if_due, note_allocation, note_release};
    const char *path = NULL;
    const char *names[MOST_ALLOCATOR_SYMBOLS] = {0};
    if (!PyArg_ParseTuple(args, "sss|ss", &path, &names[0], &names[1], &names[2], &names[3]))
        return NULL;
    void *library = probe.installed ? NULL : rc_os_find_library(path);
    if (library && redirect_allocator(library, names, &watcher)) {
        (void)rc_os_around_fork(lock_probe, unlock_probe, unlock_probe);
        probe.installed = true;
    }
    return PyBool_FromLong(probe.installed);
}

static PyObject *read_for_user(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    recoup_memory memory = heap_read(HEAP_FOR_USER);
    return Py_BuildValue("LL", (long long)memory.now_bytes, (long long)memory.most_bytes);
}

static PyObject *note_collection(PyObject *module, PyObject *begins) {
    (void)module;
    lock_probe();
    probe.collecting = begins == Py_True;
    unlock_probe();
    Py_RETURN_NONE;
}

int add_heap_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"heap_install", install, METH_VARARGS, "Starts counting: library, its symbols."},
        {"heap_read", read_for_user, METH_NOARGS, "Live bytes, and their peak since last asked."},
        {"heap_collecting", note_collection, METH_O, "A collection begins, or has ended."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
