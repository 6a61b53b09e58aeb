/* Streams groups of every kind of home, on the CPU or with the argument "cuda" on that driver. */
#include "base/memory.h"
#include "recoup/weights.h"
#include "support/device.h"
#include "support/faulty_disk.h"
#include "support/model.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef _WIN32
#include <sys/mman.h>
#endif

#include <cmocka.h>

enum { GROUPS = 6, WRITABLE = 5, HOMES = 2, MOST_SLOTS = 4 };

/* The second is read in two pieces. */
static const size_t HOME_BYTES[HOMES] = {1000, (4 << 20) + 12345};
static const size_t SLOT_BYTES = (4 << 20) + (256 << 10);

static int ordinal = RECOUP_CPU;

static struct {
    test_device *device;
    void *stream;
    recoup_window *window;
    rc_span slots[MOST_SLOTS];
    size_t claimed_count;
    char path[32];
    FILE *checkpoint;
    const rc_os_file *own_file;
    char *contents[GROUPS][HOMES];
    recoup_home *homes[GROUPS][HOMES];
    recoup_group *groups[GROUPS];
    atomic_int wrong_count;
} rig;

static void *claim(void *context, size_t slot, size_t bytes) {
    (void)context;
    assert_true(slot < MOST_SLOTS);
    if (!rig.slots[slot].data) rig.slots[slot] = device_allocate(rig.device, 1, SLOT_BYTES, 0);
    assert_true(bytes <= rig.slots[slot].bytes);
    rig.claimed_count = RC_MAX(rig.claimed_count, slot + 1);
    return rig.slots[slot].data;
}

static recoup_status make_writable(const char *contents, size_t bytes, recoup_home **home) {
    recoup_weight_file *file = NULL;
    recoup_status status = recoup_weight_file_new(".", &file);
    if (!status) status = recoup_home_reserve(file, contents, bytes, home);
    recoup_weight_file_free(file);
    return status ? status : recoup_home_store(*home, contents);
}

/* The groups take turns in lying in a checkpoint, a file of their own, pinned and ordinary memory.
 * The last has writable homes. */
static recoup_status make_home(size_t group, size_t index, recoup_weight_file *checkpoint,
                               recoup_weight_file *own) {
    char *contents = rig.contents[group][index];
    size_t bytes = HOME_BYTES[index];
    recoup_home **home = &rig.homes[group][index];
    if (group == WRITABLE) return make_writable(contents, bytes, home);
    if (group % 4 == 0) {
        assert_int_equal(fseek(rig.checkpoint, 0, SEEK_END), 0);
        long offset = ftell(rig.checkpoint);
        assert_int_equal(fwrite(contents, 1, bytes, rig.checkpoint), bytes);
        assert_int_equal(fflush(rig.checkpoint), 0);
        return recoup_home_map(checkpoint, (uint64_t)offset, bytes, home);
    }
    if (group % 4 == 1) return recoup_home_write(own, contents, bytes, home);
    if (group % 4 == 3 || ordinal == RECOUP_CPU) return recoup_home_borrow(contents, bytes, home);
    recoup_status status = recoup_home_pin(ordinal, bytes, home);
    if (status == RECOUP_OK) memcpy(recoup_home_data(*home), contents, bytes);
    return status;
}

static recoup_status build(void) {
    recoup_weight_file *checkpoint = NULL;
    recoup_weight_file *own = NULL;
    recoup_status status =
        recoup_window_new(ordinal, &(recoup_window_host){.claim = claim}, &rig.window);
    if (!status) status = recoup_weight_file_open(fileno(rig.checkpoint), "model.bin", &checkpoint);
    if (!status) status = recoup_weight_file_new(".", &own);
    rig.own_file = seen.file;
    for (size_t group = 0; group < GROUPS && !status; group++) {
        for (size_t i = 0; i < HOMES && !status; i++) status = make_home(group, i, checkpoint, own);
        if (!status)
            status = recoup_group_new(rig.window, rig.homes[group], HOMES, &rig.groups[group]);
    }
    if (!status) recoup_groups_order(rig.groups, GROUPS);
    recoup_weight_file_free(checkpoint);
    recoup_weight_file_free(own);
    return status;
}

static void demolish(void) {
    for (size_t group = 0; group < GROUPS; group++) {
        recoup_group_free(rig.groups[group]);
        for (size_t i = 0; i < HOMES; i++) recoup_home_free(rig.homes[group][i]);
    }
    recoup_window_free(rig.window);
    rig.window = NULL;
    memset((void *)rig.groups, 0, sizeof rig.groups);
    memset((void *)rig.homes, 0, sizeof rig.homes);
}

static int set_up(void **state) {
    (void)state;
    memset(&rig, 0, sizeof rig);
    faults = (disk_faults){0};
    rig.device = device_new(ordinal);
    rig.stream = device_stream(rig.device, 1);
    (void)snprintf(rig.path, sizeof rig.path, "checkpoint-%d", rc_os_process());
    rig.checkpoint = fopen(rig.path, "w+b");
    for (size_t group = 0; group < GROUPS; group++)
        for (size_t i = 0; i < HOMES; i++) {
            char *contents = rig.contents[group][i] = malloc(HOME_BYTES[i]);
            memset(contents, (int)((HOMES * group) + i), HOME_BYTES[i]);
            for (size_t at = 0; at < HOME_BYTES[i]; at += 251) contents[at] = (char)(at >> 8U);
        }
    return build();
}

static int tear_down(void **state) {
    (void)state;
    demolish();
    for (size_t slot = 0; slot < rig.claimed_count; slot++)
        device_release(rig.device, rig.slots[slot]);
    assert_string_equal(device_finish(rig.device), "");
    device_free(rig.device);
    for (size_t group = 0; group < GROUPS; group++)
        for (size_t i = 0; i < HOMES; i++) free(rig.contents[group][i]);
    return fclose(rig.checkpoint) || remove(rig.path);
}

typedef struct comparison {
    const char *found, *expected;
    size_t bytes;
} comparison;

static void compare(void *argument) {
    comparison *self = argument;
    rig.wrong_count += memcmp(self->found, self->expected, self->bytes) != 0;
    free(self);
}

static void compare_later(const char *found, size_t group, size_t home) {
    comparison *self = malloc(sizeof *self);
    *self = (comparison){found, rig.contents[group][home], HOME_BYTES[home]};
    device_launch(rig.device, rig.stream, compare, self,
                  &(standin_access){found, HOME_BYTES[home], false}, 1);
}

/* Queues the block's kernels. */
static void compute(size_t group, size_t slot) {
    const char *memory = rig.slots[slot].data;
    for (size_t i = 0; i < HOMES; i++)
        compare_later(memory + recoup_group_offset(rig.groups[group], i), group, i);
}

static recoup_status run_pass(recoup_direction direction, bool gives_back_early) {
    recoup_status status = RECOUP_OK;
    for (size_t turn = 0; turn < GROUPS && !status; turn++) {
        size_t group = direction == RECOUP_FORWARD ? turn : GROUPS - 1 - turn;
        size_t slot = 0;
        status = recoup_window_take(rig.window, rig.groups[group], direction, rig.stream, &slot);
        if (status) break;
        if (!gives_back_early) compute(group, slot);
        status = recoup_window_give_back(rig.window, slot, rig.stream);
        if (gives_back_early) compute(group, slot);
    }
    recoup_status ended = recoup_window_end_pass(rig.window);
    return status ? status : ended;
}

static void assert_step_is_right(void) {
    assert_int_equal(run_pass(RECOUP_FORWARD, false), RECOUP_OK);
    assert_int_equal(run_pass(RECOUP_BACKWARD, false), RECOUP_OK);
    assert_string_equal(device_finish(rig.device), "");
    assert_int_equal(rig.wrong_count, 0);
}

static void test_the_last_groups_of_forward_stay_for_backward(void **state) {
    (void)state;
    for (size_t slots = 1; slots <= 3; slots++) {
        assert_int_equal(recoup_window_set_slots(rig.window, slots), RECOUP_OK);
        uint64_t before = recoup_window_describe(rig.window).fetched_bytes;
        assert_step_is_right();
        assert_int_equal(recoup_window_describe(rig.window).fetched_bytes - before,
                         (((size_t)2 * GROUPS) - slots) * (HOME_BYTES[0] + HOME_BYTES[1]));
        assert_int_equal(rig.claimed_count, slots);
    }
}

/* `calls` has the digit of a group for each call. */
static void run_calls(const char *calls) {
    size_t count = strlen(calls);
    for (size_t turn = 0; turn < 2 * count; turn++) {
        recoup_direction direction = turn < count ? RECOUP_FORWARD : RECOUP_BACKWARD;
        size_t group = calls[turn < count ? turn : (2 * count) - 1 - turn] - '0';
        size_t slot = 0;
        assert_false(
            recoup_window_take(rig.window, rig.groups[group], direction, rig.stream, &slot));
        compute(group, slot);
        assert_false(recoup_window_give_back(rig.window, slot, rig.stream));
        if (turn % count == count - 1) assert_false(recoup_window_end_pass(rig.window));
    }
}

static recoup_plan *plan_calls(const char *calls, int32_t slots) {
    static model sample;
    model_write_chain(&sample, strlen(calls), 1 << 20);
    for (size_t i = 0; calls[i]; i++) {
        sample.calls[i].block = calls[i] - '0';
        sample.calls[i].weight_bytes = (int64_t)(HOME_BYTES[0] + HOME_BYTES[1]);
    }
    recoup_request request = {
        .links = {{.out_bytes_per_second = 1e9, .in_bytes_per_second = 1e9}},
        .link_count = 1,
        .streaming = {.kind = RECOUP_STREAM_ALL, .has_home = true, .slots = slots}};
    recoup_profile *profile = NULL;
    recoup_plan *plan = NULL;
    assert_false(model_profile(&sample, &profile));
    assert_false(recoup_plan_new(profile, &request, &plan));
    recoup_profile_free(profile);
    return plan;
}

static void test_a_step_fetches_what_its_plan_has_predicted(void **state) {
    (void)state;
    /* Blocks that are called several times in a row, and blocks out of their order. */
    const char *steps[] = {"001112345", "024135"};
    for (size_t trial = 0; trial < 6; trial++) {
        const char *calls = steps[trial % 2];
        int32_t slots = 1 + (int32_t)(trial / 2);
        assert_false(recoup_window_set_slots(rig.window, slots));
        recoup_groups_order(rig.groups, GROUPS);
        run_calls(calls); /* The window learns the order. */
        uint64_t expected_bytes[GROUPS];
        for (size_t group = 0; group < GROUPS; group++)
            expected_bytes[group] = recoup_group_fetched_bytes(rig.groups[group]);
        recoup_plan *plan = plan_calls(calls, slots);
        for (size_t i = 0; i < plan->load_count; i++)
            expected_bytes[calls[plan->loads[i].call] - '0'] += plan->loads[i].bytes;
        recoup_plan_free(plan);
        run_calls(calls);
        for (size_t group = 0; group < GROUPS; group++)
            assert_int_equal(recoup_group_fetched_bytes(rig.groups[group]), expected_bytes[group]);
    }
    assert_step_is_right();
}

/* On CUDA the pinned homes are copied in parts, between the pieces of the others. */
static void test_a_group_may_mix_every_kind_of_home(void **state) {
    (void)state;
    enum { COUNT = GROUPS * HOMES };
    recoup_home *homes[COUNT];
    for (size_t i = 0; i < COUNT; i++) homes[i] = rig.homes[i % GROUPS][i / GROUPS];
    recoup_group *group = NULL;
    assert_false(recoup_group_new(rig.window, homes, COUNT, &group));
    rig.slots[0] = device_allocate(rig.device, 1, recoup_group_bytes(group), 0);
    size_t slot = 0;
    assert_false(recoup_window_take(rig.window, group, RECOUP_FORWARD, rig.stream, &slot));
    for (size_t i = 0; i < COUNT; i++)
        compare_later((char *)rig.slots[slot].data + recoup_group_offset(group, i), i % GROUPS,
                      i / GROUPS);
    assert_false(recoup_window_give_back(rig.window, slot, rig.stream));
    recoup_group_free(group);
    assert_step_is_right();
}

static void test_a_taken_slot_is_never_filled(void **state) {
    (void)state;
    size_t slots[3] = {0};
    for (size_t group = 0; group < 3; group++)
        assert_int_equal(recoup_window_take(rig.window, rig.groups[group], RECOUP_FORWARD,
                                            rig.stream, &slots[group]),
                         RECOUP_OK);
    assert_int_equal(recoup_window_clear(rig.window), RECOUP_INVALID);
    for (size_t group = 3; group-- > 0;) {
        compute(group, slots[group]);
        assert_int_equal(recoup_window_give_back(rig.window, slots[group], rig.stream), RECOUP_OK);
    }
    assert_int_equal(recoup_window_give_back(rig.window, slots[0], rig.stream), RECOUP_INVALID);
    assert_int_equal(recoup_window_clear(rig.window), RECOUP_OK);
    assert_step_is_right();
}

static void test_a_write_reaches_the_next_pass_but_not_the_checkpoint(void **state) {
    (void)state;
    assert_step_is_right();
    for (size_t group = 0; group < GROUPS; group++)
        ((char *)recoup_home_data(rig.homes[group][1]))[7777] = rig.contents[group][1][7777] = 99;
    assert_step_is_right();
    assert_int_equal(fseek(rig.checkpoint, (long)HOME_BYTES[0] + 7777, SEEK_SET), 0);
    assert_int_equal(fgetc(rig.checkpoint), 1);

    recoup_home *home = rig.homes[0][1];
    void *data = recoup_home_data(home);
    recoup_weight_file *file = NULL;
    assert_int_equal(recoup_weight_file_new(".", &file), RECOUP_OK);
    const disk_faults failures[] = {{.free_bytes = 4096}, {.drops_writes = true}};
    for (size_t i = 0; i < sizeof failures / sizeof *failures; i++) {
        faults = failures[i];
        assert_int_not_equal(recoup_home_rewrite(home, file), RECOUP_OK);
        assert_true(recoup_pages_count(data, HOME_BYTES[1], true).written_bytes > 0);
    }
    faults = (disk_faults){0};
    assert_int_equal(recoup_home_rewrite(home, file), ON_WINDOWS ? RECOUP_IO : RECOUP_OK);
    recoup_weight_file_free(file);
    assert_int_equal(recoup_pages_count(data, HOME_BYTES[1], true).written_bytes > 0, ON_WINDOWS);
    assert_memory_equal(data, rig.contents[0][1], HOME_BYTES[1]);
    assert_step_is_right();
}

static void test_a_failed_read_is_an_error_and_the_next_pass_tries_again(void **state) {
    (void)state;
    faults.errors[RC_IN] = EIO;
    assert_int_equal(run_pass(RECOUP_FORWARD, false), RECOUP_IO);
    assert_non_null(strstr(recoup_last_error(), "cannot read"));
    faults = (disk_faults){.interrupts = true, .most_bytes = 1 << 20};
    assert_step_is_right();
    faults = (disk_faults){0};
    static _Alignas(RC_PAGE_BYTES) char zeros[RC_PAGE_BYTES];
    rc_part parts[] = {{zeros, sizeof zeros}, {0}};
    assert_int_equal(rc_os_write(rig.own_file, parts, 8192), sizeof zeros);
    assert_int_equal(recoup_window_clear(rig.window), RECOUP_OK);
    assert_int_equal(run_pass(RECOUP_FORWARD, false), RECOUP_IO);
    assert_non_null(strstr(recoup_last_error(), "checksum"));
    assert_string_equal(device_finish(rig.device), "");
    assert_int_equal(rig.wrong_count, 0);
}

static void test_a_write_to_a_writable_home_reaches_its_file(void **state) {
    (void)state;
    recoup_home *home = rig.homes[WRITABLE][1];
    char *data = recoup_home_data(home);
    char *contents = rig.contents[WRITABLE][1];
    assert_int_equal((uintptr_t)data % 64, (uintptr_t)contents % 64);
    assert_int_equal(recoup_home_load(home, true), RECOUP_OK);
    data[HOME_BYTES[1] - 1] = contents[HOME_BYTES[1] - 1] = 99;
    recoup_home_unload(home);
    recoup_pages pages = recoup_pages_count(data, HOME_BYTES[1], false);
    assert_int_equal(pages.written_bytes, 0);
    if (!ON_WINDOWS) assert_int_equal(pages.read_bytes, 0); /* Wine has no working sets. */
    assert_step_is_right();

    contents[0] = 98;
    faults = (disk_faults){.interrupts = true, .most_bytes = 1 << 20};
    assert_int_equal(recoup_home_store(home, contents), RECOUP_OK);
    assert_memory_equal(data, contents, HOME_BYTES[1]);
    faults = (disk_faults){.errors[RC_OUT] = ENOSPC};
    assert_int_equal(recoup_home_store(home, contents), RECOUP_FULL);
    assert_int_equal(recoup_home_store(rig.homes[1][1], contents), RECOUP_INVALID);
}

static void test_a_writable_home_takes_the_room_that_another_has_left(void **state) {
    (void)state;
    const char *contents = rig.contents[0][1];
    recoup_weight_file *file = NULL;
    recoup_home *homes[2] = {0};
    assert_int_equal(recoup_weight_file_new(".", &file), RECOUP_OK);
    for (int turn = 0; turn < 6; turn++) {
        recoup_home **home = &homes[turn % 2];
        recoup_home_free(*home);
        assert_int_equal(recoup_home_reserve(file, contents, HOME_BYTES[1], home), RECOUP_OK);
        assert_int_equal(recoup_home_store(*home, rig.contents[turn][1]), RECOUP_OK);
    }
    assert_in_range(file_bytes(seen.file), 2 * HOME_BYTES[1], 2 * SLOT_BYTES);
    for (int i = 0; i < 2; i++) {
        assert_memory_equal(recoup_home_data(homes[i]), rig.contents[4 + i][1], HOME_BYTES[1]);
        recoup_home_free(homes[i]);
    }
    recoup_weight_file_free(file);
}

#ifndef _WIN32
static void test_a_writable_home_that_cannot_be_read_is_an_error(void **state) {
    (void)state;
    recoup_home *home = rig.homes[WRITABLE][1];
    if (madvise(NULL, 0, 22 /* MADV_POPULATE_READ */) != 0) skip();
    assert_true(resize_file(seen.file, 0));
    assert_int_equal(recoup_home_load(home, false), RECOUP_IO);
    assert_int_equal(recoup_home_load(home, true), RECOUP_IO);
}
#endif

static void test_each_allocation_may_fail(void **state) {
    (void)state;
    long left = -1;
    for (long countdown = 0; left < 0; countdown += SLOWDOWN) {
        demolish();
        rc_fail_allocation(countdown);
        recoup_status status = build();
        if (!status) status = run_pass(RECOUP_FORWARD, false);
        left = rc_fail_allocation(-1);
        assert_int_equal(status, left < 0 ? RECOUP_NO_MEMORY : RECOUP_OK);
        assert_string_equal(device_finish(rig.device), "");
    }
    assert_int_equal(rig.wrong_count, 0);
}

/* The stand-in's misuses are races. ThreadSanitizer would stop at them. */
static void assert_misuse_is_noticed(const standin_controls *standin, bool gives_back_early) {
    assert_int_equal(run_pass(RECOUP_FORWARD, gives_back_early), RECOUP_OK);
    standin->ignore_waits(STANDIN_COMPUTES, STANDIN_COMPUTES);
    assert_string_not_equal(device_finish(rig.device), "");
    standin->forget_misuses();
    rig.wrong_count = 0;
    assert_step_is_right();
}

static void test_ignoring_a_wait_or_reusing_a_slot_early_is_noticed(void **state) {
    (void)state;
    const standin_controls *standin = ordinal == RECOUP_CPU || UNDER_TSAN ? NULL : find_standin();
    if (!standin) skip();
    assert_step_is_right();
    standin->ignore_waits(STANDIN_COMPUTES, STANDIN_COPIES_IN);
    assert_misuse_is_noticed(standin, false);
    standin->ignore_waits(STANDIN_COPIES_IN, STANDIN_COMPUTES);
    assert_misuse_is_noticed(standin, false);
    assert_misuse_is_noticed(standin, true);
}

static void test_each_driver_call_may_fail(void **state) {
    (void)state;
    const standin_controls *standin = ordinal == RECOUP_CPU ? NULL : find_standin();
    if (!standin) skip();
    long left = -1;
    for (long countdown = 0; left < 0; countdown += 3L * SLOWDOWN) {
        standin->fail_call(countdown, false);
        (void)run_pass(RECOUP_FORWARD, false);
        left = standin->fail_call(-1, false);
        assert_string_equal(device_finish(rig.device), "");
        assert_int_equal(rig.wrong_count, 0);
    }
    assert_step_is_right();
}

int main(int argument_count, char **arguments) {
    if (argument_count > 1 && strcmp(arguments[1], "cuda") == 0) {
        ordinal = last_cuda_device();
        if (ordinal == RECOUP_CPU) return EXIT_SKIPPED;
    }
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(test_the_last_groups_of_forward_stay_for_backward),
        TEST(test_a_step_fetches_what_its_plan_has_predicted),
        TEST(test_a_group_may_mix_every_kind_of_home),
        TEST(test_a_taken_slot_is_never_filled),
        TEST(test_a_write_reaches_the_next_pass_but_not_the_checkpoint),
        TEST(test_a_failed_read_is_an_error_and_the_next_pass_tries_again),
        TEST(test_a_write_to_a_writable_home_reaches_its_file),
        TEST(test_a_writable_home_takes_the_room_that_another_has_left),
#ifndef _WIN32
        TEST(test_a_writable_home_that_cannot_be_read_is_an_error),
#endif
        TEST(test_each_allocation_may_fail),
        TEST(test_ignoring_a_wait_or_reusing_a_slot_early_is_noticed),
        TEST(test_each_driver_call_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
