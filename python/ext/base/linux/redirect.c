/* libc10 calls its own allocate and free functions through its table of imports, so those two
 * entries are replaced. */
#include "ext/base/redirect.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const heap_watcher *watcher;
static void *(*allocate)(size_t);
static void (*release)(void *);

static void *watched_allocate(size_t bytes) {
    watcher->before_allocation(bytes);
    void *data = allocate(bytes);
    if (data) watcher->after_allocation(data, bytes);
    return data;
}

static void watched_release(void *data) {
    watcher->before_release(data);
    release(data);
}

static const void *address_in(const struct link_map *library, ElfW(Addr) address) {
    /* Most loaders have made the dynamic section's addresses absolute already. */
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

/* Whether `page` lies in the RELRO segment, which the loader makes read-only after relocation. */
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

bool redirect_allocator(void *library, const char *const *names, const heap_watcher *wanted) {
    struct link_map *map = NULL;
    if (dlinfo(library, RTLD_DI_LINKMAP, (void *)&map) != 0) return false;
    void **allocate_slot = find_import(map, names[0]);
    void **release_slot = find_import(map, names[1]);
    allocate = (void *(*)(size_t))dlsym(library, names[0]);
    release = (void (*)(void *))dlsym(library, names[1]);
    watcher = wanted;
    return allocate_slot && release_slot && allocate && release &&
           overwrite(release_slot, (void *)watched_release) &&
           overwrite(allocate_slot, (void *)watched_allocate);
}
