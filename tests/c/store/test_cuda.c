/* What only the stand-in can show of a tier on CUDA: each wait matters, and each call may fail. */
#include "store/clock.h"
#include "store/tier.h"
#include "support/rig.h"

/* Moves from stream to stream, so that no wait is implied by another. Returns the first failure.
 * On the host tier the first value is staged. The second lies in a pinned slab and in a new one,
 * and the third reuses its memory. */
static recoup_status run_step(test_rig *rig, size_t bytes) {
    rc_parcel *first = NULL;
    rc_parcel *second = NULL;
    rc_parcel *third = NULL;
    size_t first_bytes = rig->kind == HOST_FOR_CUDA ? (2 * MIB) - (4 * KIB) : 4 * KIB;
    recoup_status status = rig_new_tier(rig, 64 * MIB);
    if (status == RECOUP_OK) status = rig_store(rig, 0, first_bytes, 1, &first);
    recoup_tier_end_step(rig->tier);
    if (status == RECOUP_OK) rc_host_tier_await_pinning(rig->tier);
    if (status == RECOUP_OK) status = rig_store(rig, 0, bytes, 2, &second);
    if (status == RECOUP_OK) status = rig_fetch(rig, 1, bytes, 2, second);
    rc_parcel_free(second);
    if (status == RECOUP_OK) status = rig_store(rig, 2, 10000, 3, &third);
    if (status == RECOUP_OK) status = rig_fetch(rig, 0, 10000, 3, third);
    rc_parcel_free(third);
    rc_parcel_free(first);
    rig_free_tier(rig);
    return status;
}

static void test_ignoring_any_one_wait_is_noticed(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    /* Three pieces, so that a slot of the disk tier's staging is reused. */
    size_t bytes = rig->kind == HOST_FOR_CUDA ? 64 * KIB : (8 * MIB) + KIB;
    long wait = 0;
    for (;; wait++) {
        rig->standin->ignore_wait(wait);
        assert_ok(run_step(rig, bytes));
        if (rig->standin->ignore_wait(-1) >= 0) break;
        if (!*device_finish(rig->device)) fail_msg("nothing missed wait %ld", wait);
    }
    assert_device_is_well(rig);
    assert_true(wait >= 13);
}

static void fail_each_call(test_rig *rig, bool fatal) {
    rig->standin->hold(true);
    size_t error_count = 0;
    for (long call = 0;; call++) {
        rig_free_tier(rig);
        rig->standin->fail_call(call, fatal);
        recoup_status status = run_step(rig, 64 * KIB);
        if (rig->standin->fail_call(-1, false) >= 0) {
            assert_ok(status);
            break;
        }
        /* A call that only times or frees something may fail unnoticed. */
        if (status != RECOUP_OK) {
            assert_fails(status, status == RECOUP_FULL ? status : RECOUP_DEVICE, "launch failure");
            error_count++;
        }
        const char *problem = device_finish(rig->device);
        if (*problem) fail_msg("after call %ld failed: %s", call, problem);
    }
    assert_true(error_count >= 40);
}

static void test_each_call_may_fail_once(void **state) { fail_each_call(*state, false); }
static void test_the_device_may_die_at_each_call(void **state) { fail_each_call(*state, true); }

static void test_a_value_survives_a_failed_fetch(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    size_t bytes = rig->kind == HOST_FOR_CUDA ? 64 * KIB : (4 * MIB) + KIB;
    for (long call = 0, left = -1; left < 0; call++) {
        rc_parcel *parcel = NULL;
        assert_ok(rig_store(rig, 0, bytes, (unsigned)call, &parcel));
        rig->standin->fail_call(call, false);
        (void)rig_fetch(rig, 1, bytes, (unsigned)call, parcel);
        left = rig->standin->fail_call(-1, false);
        assert_ok(rig_fetch(rig, 2, bytes, (unsigned)call, parcel));
        rc_parcel_free(parcel);
        assert_device_is_well(rig);
    }
}

static void test_a_freed_tier_leaves_nothing_in_the_driver(void **state) {
    test_rig *rig = *state;
    assert_ok(run_step(rig, 64 * KIB)); /* fills the test's own cache of memory */
    standin_counts before = rig->standin->counts();
    assert_ok(run_step(rig, 64 * KIB));
    assert_int_equal(rig->standin->counts().handles, before.handles);
    assert_int_equal(rig->standin->counts().pinned_bytes, before.pinned_bytes);
}

static void test_the_callers_context_stays_current(void **state) {
    test_rig *rig = *state;
    rc_cuda other;
    assert_int_not_equal(rig->ordinal, 0);
    assert_ok(rc_cuda_open(&other, 0));
    assert_ok(rc_cuda_enter(&other));
    assert_ok(run_step(rig, 64 * KIB));
    rc_context current = NULL;
    assert_int_equal(other.cuCtxPopCurrent(&current), RC_CUDA_SUCCESS);
    assert_ptr_equal(current, other.context);
    rc_cuda_close(&other);
}

static void test_a_missing_device_is_named(void **state) {
    test_rig *rig = *state;
    rig->ordinal = 9;
    assert_fails(rig_new_tier(rig, MIB), RECOUP_DEVICE, "device 9: invalid device ordinal");
    rc_clock *clock = NULL;
    assert_fails(rc_clock_new(9, &clock), RECOUP_DEVICE, "device 9");
    rig->ordinal = -2;
    assert_fails(rig_new_tier(rig, MIB), RECOUP_INVALID, "-2 is not a");
}

/* --- The host tier and the clock ------------------------------------------------------------- */

/* Stores `total_bytes` as `count` values, then fetches them in reverse. */
static void run_shape(test_rig *rig, size_t total_bytes, unsigned count) {
    rc_parcel *parcels[128];
    size_t bytes = total_bytes / count;
    for (unsigned i = 0; i < count; i++) assert_ok(rig_store(rig, 0, bytes, i, &parcels[i]));
    for (unsigned i = count; i-- > 0;) {
        assert_ok(rig_fetch(rig, 0, bytes, i, parcels[i]));
        rc_parcel_free(parcels[i]);
    }
}

static void end_step(test_rig *rig) {
    recoup_tier_end_step(rig->tier);
    rc_host_tier_await_pinning(rig->tier);
    assert_device_is_well(rig);
}

static size_t pinned_bytes(test_rig *rig) { return recoup_tier_describe(rig->tier).pinned_bytes; }

static void test_the_arena_is_staged_then_pinned_and_never_blocks(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    rig_round_trip(rig, KIB); /* pins the staging slots */
    standin_counts before = rig->standin->counts();
    run_shape(rig, 9 * MIB, 3);
    end_step(rig);
    standin_counts warm = rig->standin->counts();
    assert_true(warm.host_functions > before.host_functions);
    assert_int_equal(pinned_bytes(rig), 10 * MIB);

    run_shape(rig, 10 * MIB, 2);
    run_shape(rig, 10 * MIB, 128);
    end_step(rig);
    assert_int_equal(rig->standin->counts().host_functions, warm.host_functions);
    assert_int_equal(rig->standin->counts().pinned_bytes, warm.pinned_bytes);
    assert_int_equal(rig->standin->counts().blocking_calls, before.blocking_calls);
    assert_false(recoup_tier_describe(rig->tier).staged);
}

static void test_memory_that_steps_no_longer_use_is_given_back(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    run_shape(rig, 10 * MIB, 5);
    for (int step = 0; step < 20; step++) {
        recoup_tier_end_step(rig->tier); /* with copies still queued */
        end_step(rig);
        assert_int_equal(pinned_bytes(rig), step < 16 ? 10 * MIB : 2 * MIB);
        run_shape(rig, MIB / 8, 2);
    }
    run_shape(rig, 6 * MIB, 2);
    end_step(rig);
    assert_int_equal(pinned_bytes(rig), 6 * MIB);
}

static void test_a_value_that_outlives_many_steps_keeps_its_memory(void **state) {
    test_rig *rig = *state;
    rc_parcel *held = NULL;
    assert_ok(rig_store(rig, 0, 3 * MIB, 1, &held));
    for (int step = 0; step < 40; step++) end_step(rig);
    assert_ok(rig_fetch(rig, 0, 3 * MIB, 1, held));
    rc_parcel_free(held);
}

static void test_what_is_set_aside_is_unpinned_unless_it_is_in_use(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    rc_parcel *low = NULL;
    rc_parcel *high = NULL;
    assert_ok(rig_store(rig, 0, 4 * MIB, 1, &low));
    assert_ok(rig_store(rig, 0, MIB, 2, &high));
    rc_parcel_free(low);
    assert_false(recoup_tier_set_aside(rig->tier, 62 * MIB));
    assert_ok(rig_fetch(rig, 0, MIB, 2, high));
    rc_parcel_free(high);
    assert_true(recoup_tier_set_aside(rig->tier, 62 * MIB));
    end_step(rig);
    assert_int_equal(pinned_bytes(rig), 2 * MIB);
}

static void test_events_are_reused_from_step_to_step(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    size_t handles = 0;
    for (int step = 0; step < 4; step++) {
        run_shape(rig, 128 * KIB, 128);
        assert_device_is_well(rig);
        if (step == 1) handles = rig->standin->counts().handles;
    }
    assert_int_equal(rig->standin->counts().handles, handles);
}

static void test_the_arena_never_pins_beyond_its_capacity(void **state) {
    test_rig *rig = *state;
    assert_ok(rig_new_tier(rig, 3 * MIB));
    run_shape(rig, 3 * MIB, 4);
    end_step(rig);
    assert_int_equal(pinned_bytes(rig), 3 * MIB);
}

static void test_what_the_driver_will_not_pin_is_staged_and_others_can_still_pin(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    rig_round_trip(rig, KIB);
    end_step(rig);
    rig->standin->limit_pinned(rig->standin->counts().pinned_bytes + (7 * MIB));
    for (int step = 0; step < 3; step++) {
        run_shape(rig, 12 * MIB, 4);
        end_step(rig);
    }
    recoup_tier_info info = recoup_tier_describe(rig->tier);
    assert_true(info.staged);
    assert_int_equal(info.link.capacity_bytes, 64 * MIB);
    assert_int_equal(info.pinned_bytes, 4 * MIB); /* half of the 8 that it got */
    assert_true(info.link.in_bytes_per_second < 0.5 * STANDIN_BYTES_PER_SECOND);
}

static void test_a_driver_that_pins_nothing_leaves_no_capacity(void **state) {
    test_rig *rig = *state;
    rig->standin->limit_pinned(rig->standin->counts().pinned_bytes);
    rc_parcel *refused = NULL;
    assert_fails(rig_store(rig, 0, MIB, 2, &refused), RECOUP_FULL, "cannot pin");
    assert_int_equal(recoup_tier_describe(rig->tier).link.capacity_bytes, 0);
}

/* NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment */
static void test_beyond_half_of_the_free_ram_is_scarce_and_a_quarter_is_left(void **state) {
    test_rig *rig = *state;
    assert_false(recoup_tier_describe(rig->tier).link.frugal);
    state_free_ram("67108864");
    assert_ok(rig_new_tier(rig, RECOUP_AUTO_CAPACITY));
    recoup_link first = recoup_tier_describe(rig->tier).link;
    run_shape(rig, 8 * MIB, 2);
    state_free_ram("25165824");
    end_step(rig);
    state_free_ram("");
    assert_true(first.frugal);
    assert_int_equal(first.capacity_bytes, 48 * MIB);
    assert_int_equal(first.scarce_bytes, 16 * MIB);
    recoup_link later = recoup_tier_describe(rig->tier).link;
    assert_int_equal(later.capacity_bytes, (8 + 24) / 4 * 3 * MIB);
    assert_int_equal(later.scarce_bytes, 8 * MIB);
}
/* NOLINTEND(concurrency-mt-unsafe) */

static void test_the_link_is_measured_without_the_waits(void **state) {
    test_rig *rig = *state;
    for (int step = 0; step < 4; step++) {
        run_shape(rig, 32 * KIB, 32);
        run_shape(rig, 2 * MIB, 2);
        assert_device_is_well(rig);
    }
    recoup_link link = recoup_tier_describe(rig->tier).link;
    assert_float_equal(link.out_bytes_per_second / STANDIN_BYTES_PER_SECOND, 1, 0.1);
    assert_float_equal(link.in_bytes_per_second / STANDIN_BYTES_PER_SECOND, 1, 0.1);
    assert_float_equal(link.latency_seconds / STANDIN_LATENCY_SECONDS, 1, 0.1);
    assert_true(link.compute_seconds_per_byte == 0);
}

static void do_nothing(void *unused) { (void)unused; }

static void test_the_clock_never_waits_and_reuses_its_events(void **state) {
    test_rig *rig = *state;
    rig->standin->hold(true);
    standin_counts before = rig->standin->counts();
    rc_clock *clock = NULL;
    assert_ok(rc_clock_new(rig->ordinal, &clock));
    for (int step = 0; step < 3; step++) {
        int32_t start = rc_clock_mark(clock, NULL);
        device_launch(rig->device, NULL, do_nothing, NULL, NULL, 0);
        int32_t end = rc_clock_mark(clock, NULL);
        double seconds = 0;
        assert_false(rc_clock_between(clock, start, end, &seconds));
        assert_device_is_well(rig);
        assert_true(rc_clock_between(clock, start, end, &seconds));
        assert_float_equal(seconds, STANDIN_KERNEL_SECONDS, 1e-6);
        rc_clock_reset(clock);
    }
    assert_int_equal(rig->standin->counts().handles, before.handles + 3);
    for (long call = 0; call < 2; call++) {
        rig->standin->fail_call(call, false);
        assert_int_equal(rc_clock_mark(clock, NULL), RC_NO_MARK);
    }
    rc_clock_free(clock);
    assert_int_equal(rig->standin->counts().handles, before.handles);
    assert_int_equal(rig->standin->counts().blocking_calls, before.blocking_calls);
}

int main(int argument_count, char **arguments) {
    if (argument_count != 2 || !find_standin()) {
        print_error("Run this through CTest, which puts the stand-in on the library path.\n");
        return 1;
    }
    choose_rig(argument_count, arguments);
    const struct CMUnitTest any_tier[] = {
        rig_test(test_ignoring_any_one_wait_is_noticed),
        rig_test(test_each_call_may_fail_once),
        rig_test(test_the_device_may_die_at_each_call),
        rig_test(test_a_value_survives_a_failed_fetch),
        rig_test(test_a_freed_tier_leaves_nothing_in_the_driver),
        rig_test(test_the_callers_context_stays_current),
        rig_test(test_a_missing_device_is_named),
    };
    const struct CMUnitTest host_tier[] = {
        rig_test(test_the_arena_is_staged_then_pinned_and_never_blocks),
        rig_test(test_memory_that_steps_no_longer_use_is_given_back),
        rig_test(test_a_value_that_outlives_many_steps_keeps_its_memory),
        rig_test(test_what_is_set_aside_is_unpinned_unless_it_is_in_use),
        rig_test(test_events_are_reused_from_step_to_step),
        rig_test(test_the_arena_never_pins_beyond_its_capacity),
        rig_test(test_what_the_driver_will_not_pin_is_staged_and_others_can_still_pin),
        rig_test(test_a_driver_that_pins_nothing_leaves_no_capacity),
        rig_test(test_beyond_half_of_the_free_ram_is_scarce_and_a_quarter_is_left),
        rig_test(test_the_link_is_measured_without_the_waits),
        rig_test(test_the_clock_never_waits_and_reuses_its_events),
    };
    int failures = cmocka_run_group_tests(any_tier, NULL, NULL);
    if (strcmp(arguments[1], "cuda-host") == 0)
        failures += cmocka_run_group_tests(host_tier, NULL, NULL);
    return failures;
}
