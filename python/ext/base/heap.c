/* Sampling between operations misses their workspace, and PyTorch's profiler is slow and can have
 * only one user. So the library that holds PyTorch's CPU allocator has its own two calls to that
 * allocator redirected, through its table of imports, to functions that count and pass them on.
 * Where that cannot be done, readings fall back to samples of the C library's heap. */
#include "ext/base/binding.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/hash.h"
#include "ext/base/heap.h"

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
    pthread_mutex_t lock;
    void *(*allocate)(size_t);
    void (*release)(void *);
    allocation *table; /* open addressing; mapped, so that it is not part of any heap's count */
    size_t room, count;
    int64_t live_bytes, peak_bytes[HEAP_READERS];
    int64_t summed_bytes;    /* of all allocations so far */
    int64_t collected_bytes; /* freed by chance, which the engine is not shown */
    int64_t step_began_at;
    pthread_t step_thread;
    heap_alarm alarm;
    bool installed, collecting;
} probe = {.lock = PTHREAD_MUTEX_INITIALIZER};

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
    void *mapped =
        mmap(NULL, room * sizeof *old, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return false;
    probe.table = mapped;
    probe.room = room;
    for (size_t i = 0; i < old_room; i++)
        if (old[i].data) probe.table[find(old[i].data)] = old[i];
    if (old) munmap(old, old_room * sizeof *old);
    return true;
}

void heap_set_alarm(int64_t level_bytes, void (*ring)(void *context, size_t bytes), void *context) {
    pthread_mutex_lock(&probe.lock);
    probe.alarm = (heap_alarm){level_bytes, ring, context};
    pthread_mutex_unlock(&probe.lock);
}

static void ring_if_due(size_t bytes) {
    static _Thread_local bool is_ringing;
    pthread_mutex_lock(&probe.lock);
    heap_alarm set = probe.alarm;
    bool is_due = set.ring && pthread_equal(pthread_self(), probe.step_thread) &&
                  level_for(HEAP_FOR_ENGINE) + (int64_t)bytes > set.level_bytes;
    pthread_mutex_unlock(&probe.lock);
    if (!is_due || is_ringing) return;
    is_ringing = true;
    set.ring(set.context, bytes);
    is_ringing = false;
}

static void *counted_allocate(size_t bytes) {
    ring_if_due(bytes);
    void *data = probe.allocate(bytes); /* may throw, so no lock is held yet */
    if (!data) return NULL;
    pthread_mutex_lock(&probe.lock);
    if (2 * probe.count < probe.room || grow_table()) {
        allocation *entry = &probe.table[find(data)];
        probe.count += entry->data == NULL;
        probe.live_bytes += (int64_t)bytes - (int64_t)entry->bytes;
        probe.summed_bytes += (int64_t)bytes;
        *entry = (allocation){data, bytes, probe.summed_bytes};
        for (int reader = 0; reader < HEAP_READERS; reader++)
            probe.peak_bytes[reader] = RC_MAX(probe.peak_bytes[reader], level_for(reader));
    }
    pthread_mutex_unlock(&probe.lock);
    return data;
}

static void remove_at(size_t hole) {
    size_t mask = probe.room - 1;
    probe.live_bytes -= (int64_t)probe.table[hole].bytes;
    bool is_old = probe.table[hole].made_at <= probe.step_began_at;
    if (probe.collecting || (is_old && !pthread_equal(pthread_self(), probe.step_thread)))
        probe.collected_bytes += (int64_t)probe.table[hole].bytes;
    probe.count--;
    for (size_t next = (hole + 1) & mask; probe.table[next].data; next = (next + 1) & mask) {
        if (((next - home_of(probe.table[next].data)) & mask) < ((next - hole) & mask)) continue;
        probe.table[hole] = probe.table[next];
        hole = next;
    }
    probe.table[hole] = (allocation){0};
}

static void counted_release(void *data) {
    pthread_mutex_lock(&probe.lock);
    if (data && probe.room) {
        size_t place = find(data);
        if (probe.table[place].data) remove_at(place);
    }
    pthread_mutex_unlock(&probe.lock);
    probe.release(data);
}

void heap_begin_step(void) {
    pthread_mutex_lock(&probe.lock);
    probe.step_began_at = probe.summed_bytes;
    probe.step_thread = pthread_self();
    pthread_mutex_unlock(&probe.lock);
}

static void lock_probe(void) { pthread_mutex_lock(&probe.lock); }
static void unlock_probe(void) { pthread_mutex_unlock(&probe.lock); }

static const void *address_in(const struct link_map *library, ElfW(Addr) address) {
    /* Most loaders have made these absolute already. */
    if (address < library->l_addr) address += library->l_addr;
    return (const void *)address; // NOLINT(performance-no-int-to-ptr)
}

static ElfW(Xword) dynamic_value(const struct link_map *library, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

static void **find_in_table(const struct link_map *library, ElfW(Sxword) table_tag,
                            ElfW(Sxword) size_tag, const char *name) {
    const ElfW(Sym) *symbols = address_in(library, dynamic_value(library, DT_SYMTAB));
    const char *strings = address_in(library, dynamic_value(library, DT_STRTAB));
    const ElfW(Rela) *relocations = address_in(library, dynamic_value(library, table_tag));
    size_t count = dynamic_value(library, size_tag) / sizeof *relocations;
    for (size_t i = 0; i < count; i++)
        if (strcmp(strings + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name) == 0)
            return (void **)address_in(library, relocations[i].r_offset);
    return NULL;
}

static void **find_import(const struct link_map *library, const char *name) {
    if (sizeof(void *) != 8) return NULL;
    void **slot = dynamic_value(library, DT_PLTREL) == DT_RELA
                      ? find_in_table(library, DT_JMPREL, DT_PLTRELSZ, name)
                      : NULL;
    /* A build with -fno-plt, as conda-forge's is, lists its calls among the other relocations. */
    return slot ? slot : find_in_table(library, DT_RELA, DT_RELASZ, name);
}

/* The loader makes the whole pages of this segment read-only once it has filled them in. */
static int is_protected_in(struct dl_phdr_info *library, size_t size, void *page) {
    (void)size;
    uintptr_t page_end = (uintptr_t)page + (uintptr_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO && start < page_end &&
            page_end <= start + segment->p_memsz)
            return 1;
    }
    return 0;
}

static bool overwrite(void **slot, void *function) {
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    char *page = (char *)slot - ((uintptr_t)slot % page_bytes);
    bool is_protected = dl_iterate_phdr(is_protected_in, page) != 0;
    if (is_protected && mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
    __atomic_store_n(slot, function, __ATOMIC_SEQ_CST);
    if (is_protected) (void)mprotect(page, page_bytes, PROT_READ);
    return true;
}

static bool redirect(void *handle, const char *allocate_name, const char *release_name) {
    struct link_map *library = NULL;
    if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&library) != 0) return false;
    void **allocate_slot = find_import(library, allocate_name);
    void **release_slot = find_import(library, release_name);
    probe.allocate = (void *(*)(size_t))dlsym(handle, allocate_name);
    probe.release = (void (*)(void *))dlsym(handle, release_name);
    if (!allocate_slot || !release_slot || !probe.allocate || !probe.release ||
        pthread_atfork(lock_probe, unlock_probe, unlock_probe) != 0)
        return false;
    return overwrite(release_slot, (void *)counted_release) &&
           overwrite(allocate_slot, (void *)counted_allocate);
}

bool heap_is_counted(void) { return probe.installed; }

static int64_t sampled_bytes(void) {
#if defined(__GLIBC__) && __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
#else
    struct mallinfo heap = mallinfo();
    return (int64_t)(unsigned)heap.uordblks + (unsigned)heap.hblkhd;
#endif
}

recoup_memory heap_read(heap_reader reader) {
    pthread_mutex_lock(&probe.lock);
    if (!probe.installed) {
        probe.live_bytes = sampled_bytes();
        for (int other = 0; other < HEAP_READERS; other++)
            probe.peak_bytes[other] = RC_MAX(probe.peak_bytes[other], probe.live_bytes);
    }
    recoup_memory memory = {level_for(reader), probe.peak_bytes[reader], probe.peak_bytes[reader]};
    probe.peak_bytes[reader] = memory.now_bytes;
    pthread_mutex_unlock(&probe.lock);
    return memory;
}

static PyObject *install(PyObject *module, PyObject *args) {
    (void)module;
    const char *library = NULL;
    const char *allocate_name = NULL;
    const char *release_name = NULL;
    if (!PyArg_ParseTuple(args, "sss", &library, &allocate_name, &release_name)) return NULL;
    void *handle = probe.installed ? NULL : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (handle) probe.installed = redirect(handle, allocate_name, release_name);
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
        {"heap_install", install, METH_VARARGS, "Starts counting: library, its two symbols."},
        {"heap_read", read_for_user, METH_NOARGS, "Live bytes, and their peak since last asked."},
        {"heap_collecting", note_collection, METH_O, "A collection begins, or has ended."},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
