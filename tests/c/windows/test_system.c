/* What is particular to Windows: paths, files with names, views, and a GPU's budget. */
#include "os/windows/win32.h"
#include "recoup/weights.h"
#include "store/tier.h"
#include "support/faulty_disk.h"

#include <dxgi1_4.h>

enum { BYTES = 200000, PAGE = RC_PAGE_BYTES };

static const char *dxgi_path;

/* A folder can be removed only once it is empty. */
static void test_a_folder_may_have_any_name_and_is_left_empty(void **state) {
    test_rig *rig = *state;
    const wchar_t *folder = L"caf\u00e9 \u52d5\u753b";
    assert_true(CreateDirectoryW(folder, NULL));
    rig_free_tier(rig);
    assert_ok(recoup_disk_tier_new(".\\caf\u00e9 \u52d5\u753b\\", RECOUP_CPU, MIB, 1, &rig->tier));
    rig_round_trip(rig, BYTES);
    assert_false(recoup_tier_describe(rig->tier).buffered);
    assert_false(RemoveDirectoryW(folder));
    rig_free_tier(rig);
    assert_true(RemoveDirectoryW(folder));
}

static void test_no_child_process_inherits_the_file(void **state) {
    (void)state;
    const int handles[] = {seen.file->handle, seen.file->direct_handle};
    for (int i = 0; i < 2; i++) {
        DWORD flags = 0;
        assert_true(GetHandleInformation(LongToHandle(handles[i]), &flags));
        assert_false(flags & HANDLE_FLAG_INHERIT);
    }
}

static void note_written(void *context, rc_page_state state, size_t at, size_t bytes) {
    for (size_t page = at / PAGE; state == RC_PAGE_WRITTEN && page < (at + bytes) / PAGE; page++)
        *(unsigned *)context |= 1U << page;
}

static void test_a_mapping_may_begin_at_any_page_and_tells_which_were_written(void **state) {
    test_rig *rig = *state;
    static char contents[(20 * PAGE) + 100];
    for (size_t i = 0; i < sizeof contents; i++) contents[i] = (char)(i / PAGE);
    rc_os_file file;
    assert_int_equal(rc_os_create(&file, rig->folder), 0);
    assert_int_equal(rc_os_write(&file, (rc_part[]){{contents, sizeof contents}, {0}}, 0),
                     sizeof contents);
    char *pages = NULL;
    const size_t offset = (size_t)17 * PAGE;
    const size_t bytes = (size_t)4 * PAGE;
    assert_int_equal(rc_os_map(&file, offset, bytes + PAGE, false, &pages), -EINVAL);
    assert_int_equal(rc_os_map(&file, offset, bytes, false, &pages), 0);
    assert_memory_equal(pages, contents + offset, sizeof contents - offset);
    pages[PAGE] = pages[bytes - 1] = 99;
    unsigned written = 0;
    assert_true(rc_os_visit_pages(pages, bytes, note_written, &written));
    assert_int_equal(written, 0xA);
    rc_os_unmap(pages, bytes);
    rc_os_close(&file);
}

static void test_the_paging_file_counts_as_far_as_it_may_grow(void **state) {
    (void)state;
    const uint64_t ram_bytes = (uint64_t)100 * MIB;
    const uint64_t present_bytes = (uint64_t)16 * MIB;
#define MOST_BYTES(entries) rc_win32_most_paging_bytes(entries L"\0", ram_bytes, present_bytes)
    assert_int_equal(MOST_BYTES(L""), 0);
    assert_int_equal(MOST_BYTES(L"?:\\pagefile.sys"), 3 * ram_bytes);
    assert_int_equal(MOST_BYTES(L"C:\\pagefile.sys 0 0"), 3 * ram_bytes);
    assert_int_equal(MOST_BYTES(L"C:\\pagefile.sys 16 64\0C:\\other.sys 8 8"), 72 * MIB);
    assert_true(MOST_BYTES(L"C:\\pagefile.sys 16 9999999999") < UINT64_C(9999999999) * MIB);
    assert_in_range(rc_os_free_ram_bytes(), MIB, rc_os_total_ram_bytes());
}

static DXGI_QUERY_VIDEO_MEMORY_INFO *standin_budget(DXGI_MEMORY_SEGMENT_GROUP group) {
    const char *cause = NULL;
    void *dxgi = rc_os_load_library(dxgi_path, &cause);
    assert_non_null(dxgi);
    return (DXGI_QUERY_VIDEO_MEMORY_INFO *)rc_os_find_symbol(dxgi, "by_group") + group;
}

static void test_a_gpus_budget_follows_the_desktop(void **state) {
    (void)state;
    uint64_t loads = rc_os_count_loads();
    DXGI_QUERY_VIDEO_MEMORY_INFO *on_the_card = standin_budget(DXGI_MEMORY_SEGMENT_GROUP_LOCAL);
    assert_true(rc_os_count_loads() > loads);
    rc_video_memory memory;
    for (uint64_t gibibytes = 23; gibibytes > 20; gibibytes--) {
        *on_the_card = (DXGI_QUERY_VIDEO_MEMORY_INFO){gibibytes << 30U, 12345, 1, 2};
        assert_true(rc_cuda_video_memory(1, &memory));
        assert_int_equal(memory.on_card.budget_bytes, gibibytes << 30U);
        assert_int_equal(memory.on_card.used_bytes, 12345);
    }
    assert_false(rc_cuda_video_memory(0, &memory));
    assert_false(rc_cuda_video_memory(2, &memory));
}

static void test_pinning_stops_short_of_the_budget_in_ram(void **state) {
    (void)state;
    standin_budget(DXGI_MEMORY_SEGMENT_GROUP_LOCAL)->Budget = MIB;
    *standin_budget(DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL) =
        (DXGI_QUERY_VIDEO_MEMORY_INFO){.Budget = 100ULL * MIB, .CurrentUsage = 89ULL * MIB};
    recoup_home *home = NULL;
    assert_ok(recoup_home_pin(1, MIB, &home));
    recoup_home_free(home);
    assert_fails(recoup_home_pin(1, 2 * MIB, &home), RECOUP_FULL, "half of the RAM");

    test_rig rig = {.kind = HOST_FOR_CUDA, .ordinal = 1, .device = device_new(1)};
    assert_ok(rig_new_tier(&rig, 64 * MIB));
    rig_round_trip(&rig, 4 * MIB);
    rc_host_tier_await_pinning(rig.tier);
    rig_round_trip(&rig, 4 * MIB);
    assert_true(recoup_tier_describe(rig.tier).staged);
    assert_int_equal(recoup_tier_describe(rig.tier).pinned_bytes, 0);
    rig_free_tier(&rig);
    device_free(rig.device);
}

int main(int argument_count, char **arguments) {
    choose_rig(argument_count, arguments);
    dxgi_path = arguments[2];
    const struct CMUnitTest tests[] = {
        disk_test(test_a_folder_may_have_any_name_and_is_left_empty),
        disk_test(test_no_child_process_inherits_the_file),
        disk_test(test_a_mapping_may_begin_at_any_page_and_tells_which_were_written),
        cmocka_unit_test(test_the_paging_file_counts_as_far_as_it_may_grow),
        cmocka_unit_test(test_a_gpus_budget_follows_the_desktop),
        cmocka_unit_test(test_pinning_stops_short_of_the_budget_in_ram),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
