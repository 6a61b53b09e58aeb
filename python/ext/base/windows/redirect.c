/* A DLL calls its own functions directly. So two methods are replaced in the virtual table of
 * c10::DefaultCPUAllocator, and each allocation is given another deleter. The methods and the
 * deleter are found by searching for their known addresses. */
#include "ext/base/redirect.h"

#include "os/windows/win32.h"

/* The virtual methods of c10::Allocator, and the words of a DataPtr: data, context and deleter. */
enum { METHODS = 5, POINTER_WORDS = 3 };

typedef void deleter(void *data);

static const heap_watcher *watcher;
/* Microsoft's compiler passes `this`, and then a hidden pointer for the returned DataPtr. */
static void **(*allocate)(void *allocator, void **result, size_t bytes);
static deleter *release;

static void watched_release(void *data) {
    watcher->before_release(data);
    release(data);
}

static void **watched_allocate(void *allocator, void **result, size_t bytes) {
    watcher->before_allocation(bytes);
    (void)allocate(allocator, result, bytes);
    for (int word = 1; word < POINTER_WORDS; word++) {
        if (result[word] != (void *)release) continue;
        result[word] = (void *)watched_release;
        if (result[0]) watcher->after_allocation(result[0], bytes);
    }
    return result;
}

static deleter *watched_raw_deleter(void *allocator) {
    (void)allocator;
    return watched_release;
}

static void **find_method(void **table, const void *function) {
    for (int i = 0; table && function && i < METHODS; i++)
        if (table[i] == function) return &table[i];
    return NULL;
}

bool redirect_allocator(void *library, const char *const *names, const heap_watcher *wanted) {
    void *symbols[MOST_ALLOCATOR_SYMBOLS];
    for (int i = 0; i < MOST_ALLOCATOR_SYMBOLS; i++)
        symbols[i] = names[i] ? rc_os_find_symbol(library, names[i]) : NULL;
    void **table = (void **)symbols[0];
    void **allocate_slot = find_method(table, symbols[1]);
    void **raw_deleter_slot = find_method(table, symbols[2]);
    DWORD protection = 0;
    if (!allocate_slot || !raw_deleter_slot || !symbols[3] ||
        !VirtualProtect((void *)table, METHODS * sizeof *table, PAGE_READWRITE, &protection))
        return false;
    watcher = wanted;
    allocate = symbols[1];
    release = symbols[3];
    __atomic_store_n(raw_deleter_slot, (void *)watched_raw_deleter, __ATOMIC_SEQ_CST);
    __atomic_store_n(allocate_slot, (void *)watched_allocate, __ATOMIC_SEQ_CST);
    (void)VirtualProtect((void *)table, METHODS * sizeof *table, protection, &protection);
    return true;
}
