#define COBJMACROS
#include "os/windows/win32.h"

#include <initguid.h> /* so that the next header defines its identifiers */

#include <dxgi1_4.h>
#include <malloc.h>
#include <string.h>
#include <wchar.h>

enum { MOST_ADAPTERS = 16 };

static MEMORYSTATUSEX read_status(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    (void)GlobalMemoryStatusEx(&status);
    return status;
}

size_t rc_os_total_ram_bytes(void) { return read_status().ullTotalPhys; }

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* An entry reads "C:\pagefile.sys 4096 8192", with its least and its most size in MiB. Without
 * sizes, or with zeros, Windows lets it grow to three times the RAM, or an eighth of its volume.
 * The drive "?" stands for the system's. */
uint64_t rc_win32_most_paging_bytes(const wchar_t *entries, uint64_t ram_bytes,
                                    uint64_t present_bytes) {
    uint64_t most_bytes = 0;
    uint64_t room_bytes = present_bytes;
    for (const wchar_t *entry = entries; *entry; entry += wcslen(entry) + 1) {
        wchar_t root[MAX_PATH] = {entry[0], L':', L'\\'};
        if (entry[0] == L'?') (void)GetSystemWindowsDirectoryW(root, MAX_PATH);
        ULARGE_INTEGER volume;
        ULARGE_INTEGER unused;
        if (!GetDiskFreeSpaceExW(root, NULL, &volume, &unused)) continue;
        const wchar_t *last_word = wcsrchr(entry, L' ');
        uint64_t stated_bytes = last_word ? wcstoull(last_word, NULL, 10) << 20U : 0;
        most_bytes += stated_bytes ? stated_bytes : least(3 * ram_bytes, volume.QuadPart / 8);
        room_bytes += unused.QuadPart / 2; /* the rest is for the run's own files */
    }
    return least(most_bytes, room_bytes);
}

static uint64_t paging_growth_bytes(MEMORYSTATUSEX status) {
    wchar_t entries[RC_PATH_BYTES];
    DWORD bytes = sizeof entries;
    if (RegGetValueW(HKEY_LOCAL_MACHINE,
                     L"SYSTEM\\CurrentControlSet\\Control\\Session Manager\\Memory Management",
                     L"PagingFiles", RRF_RT_REG_MULTI_SZ, NULL, entries, &bytes) != ERROR_SUCCESS)
        return 0;
    uint64_t limit_bytes = status.ullTotalPageFile;
    uint64_t present_bytes = limit_bytes - least(status.ullTotalPhys, limit_bytes);
    uint64_t most_bytes = rc_win32_most_paging_bytes(entries, status.ullTotalPhys, present_bytes);
    return most_bytes - least(present_bytes, most_bytes);
}

/* An allocation fails at the commit limit even if RAM is free. Despite its name, `ullAvailPageFile`
 * is what is left below that limit. Mapped checkpoints and a GPU's memory count towards it, so by
 * default little is left until the paging file grows. */
size_t rc_os_free_ram_bytes(void) {
    MEMORYSTATUSEX status = read_status();
    if (status.ullAvailPhys <= status.ullAvailPageFile) return status.ullAvailPhys;
    return least(status.ullAvailPhys, status.ullAvailPageFile + paging_growth_bytes(status));
}

static PROCESS_MEMORY_COUNTERS read_counters(void) {
    PROCESS_MEMORY_COUNTERS counters = {0};
    (void)GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
    return counters;
}

size_t rc_os_resident_bytes(void) { return read_counters().WorkingSetSize; }

int64_t rc_os_heap_bytes(void) { return (int64_t)read_counters().PagefileUsage; }

void rc_os_trim_heap(void) { (void)_heapmin(); }

/* --- A GPU's memory -------------------------------------------------------------------------- */

/* Opening an adapter takes milliseconds, so adapters stay open. `adapter` is NULL for a GPU that
 * Windows does not manage. */
static struct {
    LUID luid;
    IDXGIAdapter3 *adapter;
} adapters[MOST_ADAPTERS];
static size_t adapter_count;
static rc_mutex adapters_lock;

static IDXGIAdapter3 *open_adapter(LUID luid) {
    const char *cause = NULL;
    void *library = rc_os_load_library("dxgi.dll", &cause);
    HRESULT(WINAPI * create)(REFIID, void **) =
        library ? rc_os_find_symbol(library, "CreateDXGIFactory1") : NULL;
    IDXGIFactory4 *factory = NULL;
    if (!create || FAILED(create(&IID_IDXGIFactory4, (void **)&factory))) return NULL;
    IDXGIAdapter3 *adapter = NULL;
    HRESULT result =
        IDXGIFactory4_EnumAdapterByLuid(factory, luid, &IID_IDXGIAdapter3, (void **)&adapter);
    (void)IDXGIFactory4_Release(factory);
    return SUCCEEDED(result) ? adapter : NULL;
}

static IDXGIAdapter3 *find_adapter(LUID luid) {
    for (size_t i = 0; i < adapter_count; i++)
        if (memcmp(&adapters[i].luid, &luid, sizeof luid) == 0) return adapters[i].adapter;
    if (adapter_count == MOST_ADAPTERS) return NULL;
    adapters[adapter_count].luid = luid;
    return adapters[adapter_count++].adapter = open_adapter(luid);
}

const bool rc_os_has_video_budgets = true;

bool rc_os_video_memory(const char *luid, rc_video_memory *memory) {
    LUID wanted;
    memcpy(&wanted, luid, sizeof wanted);
    rc_mutex_lock(&adapters_lock);
    IDXGIAdapter3 *adapter = find_adapter(wanted);
    rc_mutex_unlock(&adapters_lock);
    DXGI_QUERY_VIDEO_MEMORY_INFO card = {0};
    DXGI_QUERY_VIDEO_MEMORY_INFO ram = {0};
    if (!adapter ||
        FAILED(IDXGIAdapter3_QueryVideoMemoryInfo(adapter, 0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL,
                                                  &card)) ||
        FAILED(IDXGIAdapter3_QueryVideoMemoryInfo(adapter, 0, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL,
                                                  &ram)))
        return false;
    *memory = (rc_video_memory){{card.Budget, card.CurrentUsage}, {ram.Budget, ram.CurrentUsage}};
    return card.Budget > 0;
}
