#include "os/windows/win32.h"

#include <stdio.h>
#include <string.h>

/* An extension imports PyTorch's DLLs directly, or through one DLL of its own. */
enum { IMPORT_DEPTH = 2, MOST_LIBRARIES = 4096 };

const char *const rc_os_cuda_driver = "nvcuda.dll";

/* A bare name is looked for only among the system's libraries, and not in the working folder. */
void *rc_os_load_library(const char *path, const char **cause) {
    static _Thread_local char text[256];
    wchar_t wide[RC_PATH_BYTES];
    DWORD flags = strpbrk(path, "/\\") ? 0 : LOAD_LIBRARY_SEARCH_SYSTEM32;
    HMODULE library = rc_win32_widen(path, wide) ? LoadLibraryExW(wide, NULL, flags) : NULL;
    if (library) return library;
    DWORD error = GetLastError();
    (void)snprintf(text, sizeof text, "%s: %s (Windows error %lu)", path,
                   error == ERROR_MOD_NOT_FOUND ? "not found" : "not usable", error);
    *cause = text;
    return NULL;
}

static HMODULE find_module(const char *path, DWORD flags) {
    wchar_t wide[RC_PATH_BYTES];
    HMODULE library = NULL;
    return rc_win32_widen(path, wide) && GetModuleHandleExW(flags, wide, &library) ? library : NULL;
}

void *rc_os_find_library(const char *path) { return find_module(path, 0); }

void *rc_os_find_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by `depth` */
static bool reaches(HMODULE library, const char *symbol, int depth) {
    if (!library) return false;
    if (GetProcAddress(library, symbol)) return true;
    const char *base = (const char *)library;
    const IMAGE_NT_HEADERS *headers = (void *)(base + ((IMAGE_DOS_HEADER *)library)->e_lfanew);
    DWORD table =
        headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
    if (!depth || !table) return false;
    for (const IMAGE_IMPORT_DESCRIPTOR *needed = (void *)(base + table); needed->Name; needed++)
        if (reaches(GetModuleHandleA(base + needed->Name), symbol, depth - 1)) return true;
    return false;
}

bool rc_os_library_reaches(const char *path, const char *symbol) {
    HMODULE library = find_module(path, 0);
    bool has_symbol = reaches(library, symbol, IMPORT_DEPTH);
    if (library) (void)FreeLibrary(library);
    return has_symbol;
}

static _Atomic(uint64_t) load_count;

static void CALLBACK count_load(ULONG reason, const void *library, void *context) {
    (void)library;
    (void)context;
    enum { LOADED = 1 };
    if (reason == LOADED) atomic_fetch_add(&load_count, 1);
}

/* The loader goes on calling `count_load`, so the library that has it is pinned. */
static void watch_loads(void) {
    HMODULE own = NULL;
    (void)GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                             (const void *)&load_count, &own);
    LONG(NTAPI * subscribe)(ULONG, void(CALLBACK *)(ULONG, const void *, void *), void *, void **) =
        rc_os_find_symbol(GetModuleHandleW(L"ntdll.dll"), "LdrRegisterDllNotification");
    void *cookie = NULL;
    (void)subscribe(0, count_load, NULL, &cookie);
}

uint64_t rc_os_count_loads(void) {
    static rc_once watching;
    rc_run_once(&watching, watch_loads);
    return atomic_load(&load_count);
}

void rc_os_visit_libraries(void (*visit)(void *context, const char *path), void *context) {
    HMODULE libraries[MOST_LIBRARIES];
    DWORD bytes = 0;
    if (!EnumProcessModules(GetCurrentProcess(), libraries, sizeof libraries, &bytes)) return;
    for (size_t i = 0; i < bytes / sizeof(HMODULE) && i < MOST_LIBRARIES; i++) {
        wchar_t wide[RC_PATH_BYTES];
        char path[RC_PATH_BYTES];
        if (GetModuleFileNameW(libraries[i], wide, RC_PATH_BYTES) &&
            rc_win32_narrow(wide, path, sizeof path))
            visit(context, path);
    }
}
