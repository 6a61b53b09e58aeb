/* Which blocks' weights a plan streams, and what that costs. */
#include "base/memory.h"
#include "plan/plan.h"
#include "support/planning.h"

enum { CALLS = 8, WEIGHT_BYTES = 16 * MIB };

/* The peak of the values when all are kept. Their floor is 11 MiB. */
enum { PLAIN_BYTES = 18 * MIB, FLOOR_BYTES = 11 * MIB };

static model sample;

/* A block computes for 2 s forward and 4 s backward, and its weights take `load_seconds`. */
static recoup_request write_case(recoup_streaming_kind kind, double load_seconds) {
    model_write_chain(&sample, CALLS, MIB);
    for (size_t i = 0; i < CALLS; i++) sample.calls[i].weight_bytes = WEIGHT_BYTES;
    double rate = WEIGHT_BYTES / load_seconds;
    return (recoup_request){.links = {{.out_bytes_per_second = rate, .in_bytes_per_second = rate}},
                            .link_count = 1,
                            .streaming = {.kind = kind, .has_home = true}};
}

/* A letter for each call: its weights are Streamed, or stay. */
static void assert_streamed(const recoup_request *request, const char *expected) {
    recoup_plan *plan = plan_of(&sample, request);
    char found[MOST_MODEL_CALLS + 1] = "";
    for (size_t i = 0; i < plan->call_count; i++) found[i] = plan->calls[i].streamed ? 'S' : '.';
    assert_true(plan->fits);
    recoup_plan_free(plan);
    assert_string_equal(found, expected);
}

static void test_weights_are_no_part_of_a_plan_that_does_not_stream(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_NONE, 1);
    recoup_plan plan = totals_of(&sample, request);
    assert_int_equal(plan.peak_bytes, FLOOR_BYTES);
    assert_int_equal(plan.streamed_bytes + plan.staying_bytes + plan.slot_bytes, 0);
}

static void test_a_second_slot_hides_all_loads_but_the_first(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_ALL, 1);
    request.limit_bytes = PLAIN_BYTES + (2 * WEIGHT_BYTES);
    recoup_plan plan = totals_of(&sample, request);
    assert_int_equal(plan.weight_slots, 2);
    assert_int_equal(plan.peak_bytes, request.limit_bytes);
    /* The last two blocks of forward are still there for backward. */
    assert_int_equal(plan.streamed_bytes, ((2 * CALLS) - 2) * WEIGHT_BYTES);
    assert_seconds(plan.seconds, (6 * CALLS) + 1);
}

static void test_the_floor_has_one_slot_and_waits_for_every_load(void **state) {
    (void)state;
    recoup_plan plan = totals_of(&sample, write_case(RECOUP_STREAM_AUTO, 1));
    assert_int_equal(plan.peak_bytes, FLOOR_BYTES + WEIGHT_BYTES);
    assert_seconds(plan.stall_seconds, (2 * CALLS) - 1);
}

static void test_a_slow_link_sets_the_pace(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_ALL, 10);
    request.policy.kind = RECOUP_POLICY_NONE;
    /* The link rests while the last block runs both ways, and while the first runs backward. */
    assert_seconds(totals_of(&sample, request).seconds, (14 * 10) + 6 + 4);
}

/* Training never takes a third, and an estimate must not count on one. */
static void test_weights_that_are_all_streamed_get_two_slots(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_ALL, 3);
    request.limit_bytes = PLAIN_BYTES + (CALLS * WEIGHT_BYTES);
    assert_int_equal(totals_of(&sample, request).weight_slots, 2);
}

static void test_as_many_blocks_stay_as_fit_and_they_are_spread(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_AUTO, 0.5);
    request.limit_bytes = PLAIN_BYTES + (4 * WEIGHT_BYTES);
    assert_streamed(&request, ".SSS.SSS");
    request.limit_bytes += 2 * WEIGHT_BYTES;
    assert_streamed(&request, ".S.S.S.S");
    request.limit_bytes += 2 * WEIGHT_BYTES;
    assert_streamed(&request, "........");
}

static void test_weights_and_values_compete_for_the_device(void **state) {
    (void)state;
    /* One more block can stay if all values are recomputed, which takes 7 s. */
    recoup_request request = write_case(RECOUP_STREAM_AUTO, 0.1);
    request.limit_bytes = FLOOR_BYTES + (4 * WEIGHT_BYTES);
    recoup_plan fast = totals_of(&sample, request);
    assert_int_equal(fast.staying_bytes, WEIGHT_BYTES);
    assert_int_equal(fast.bytes.recomputed_bytes, 0);
    request = write_case(RECOUP_STREAM_AUTO, 20);
    request.limit_bytes = FLOOR_BYTES + (4 * WEIGHT_BYTES);
    recoup_plan slow = totals_of(&sample, request);
    assert_true(slow.staying_bytes >= 2 * WEIGHT_BYTES && slow.bytes.recomputed_bytes > 0);
}

static void test_a_block_without_room_for_a_home_stays(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_ALL, 1);
    request.streaming.has_home = false;
    request.links[0].capacity_bytes = (5 * WEIGHT_BYTES) + (2 * MIB);
    recoup_plan plan = totals_of(&sample, request);
    assert_int_equal(plan.staying_bytes, 3 * WEIGHT_BYTES);
    /* Values get what the homes leave. */
    assert_int_equal(plan.bytes.offloaded_bytes, 2 * MIB);
    assert_int_equal(plan.tier_bytes[0], request.links[0].capacity_bytes);
}

static void test_a_value_is_fetched_early_enough_to_queue_behind_weights(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_ALL, 2);
    request.links[0].capacity_bytes = PLAIN_BYTES;
    request.limit_bytes = FLOOR_BYTES + (2 * WEIGHT_BYTES);
    recoup_plan *plan = plan_of(&sample, &request);
    assert_true(plan->transfer_count > 0);
    assert_seconds(plan->seconds, (6 * CALLS) + 2);
    recoup_plan_free(plan);
}

static void test_calls_of_one_block_share_its_weights(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_AUTO, 1);
    for (size_t i = 0; i < CALLS; i++) sample.calls[i].block = (int32_t)i / 2;
    assert_int_equal(totals_of(&sample, request).streamed_bytes, 7 * WEIGHT_BYTES);
    request.limit_bytes = PLAIN_BYTES + (4 * WEIGHT_BYTES);
    assert_streamed(&request, "........");
}

static recoup_request generate_case(unsigned seed) {
    uint64_t random = seed;
    model_generate(&sample, seed, between(&random, 1, 12), (size_t)between(&random, 1, 12));
    int blocks = between(&random, 1, (int)sample.call_count);
    for (size_t i = 0; i < sample.call_count; i++) {
        sample.calls[i].block = (int32_t)i % blocks;
        sample.calls[i].weight_bytes = i < (size_t)blocks ? between(&random, 0, 9) * (int64_t)MIB
                                                          : sample.calls[i % blocks].weight_bytes;
    }
    recoup_link link = model_link(seed, (size_t)between(&random, 0, 100) * MIB);
    link.frugal = one_in(&random, 2);
    link.scarce_bytes = link.capacity_bytes / 3;
    return (recoup_request){.links = {link},
                            .link_count = 1,
                            .streaming = {.kind = seed % 3 ? RECOUP_STREAM_AUTO : RECOUP_STREAM_ALL,
                                          .has_home = one_in(&random, 2)}};
}

/* The time at which a call's forward or backward starts to compute. */
static double start_seconds(const recoup_plan *plan, size_t call, bool backward) {
    size_t place = 1 + (call * (size_t)(sample.graph.op_count + 1));
    if (backward) place = plan->point_count - ((call + 1) * (size_t)(sample.graph.event_count + 1));
    return plan->points[place].from_seconds + plan->points[place].stall_seconds;
}

/* Each use finds its block among the latest loads that are over, as many as there are slots. */
static void check_loads(const recoup_plan *plan) {
    for (size_t turn = 0; turn < 2 * plan->call_count; turn++) {
        size_t call = turn < plan->call_count ? turn : (2 * plan->call_count) - 1 - turn;
        double now = start_seconds(plan, call, turn != call);
        bool arrived = false;
        for (size_t i = 0; i < plan->load_count; i++)
            arrived |= sample.calls[plan->loads[i].call].block == sample.calls[call].block &&
                       plan->loads[i].until_seconds <= now + 1e-9;
        assert_int_equal(arrived, plan->calls[call].streamed);
    }
    for (size_t i = 0; i < plan->load_count; i++) {
        const recoup_load *load = &plan->loads[i];
        assert_true(load->bytes * plan->weight_slots <= plan->slot_bytes);
        assert_true(i == 0 || load[-1].until_seconds <= load->from_seconds + 1e-9);
        for (size_t j = 0; j < plan->transfer_count; j++)
            assert_true(plan->transfers[j].in_until_seconds <= load->from_seconds + 1e-9 ||
                        load->until_seconds <= plan->transfers[j].in_from_seconds + 1e-9);
    }
}

static void test_every_limit_from_the_floor_up_is_met(void **state) {
    (void)state;
    FOR_EACH_SEED(seed, 60) {
        recoup_request request = generate_case(seed);
        int64_t floor_bytes = totals_of(&sample, request).peak_bytes;
        for (int64_t units = 0; units < 100; units = (3 * units) + 1) {
            request.limit_bytes = floor_bytes + (units * MIB);
            recoup_plan *plan = plan_of(&sample, &request);
            if (!plan->fits || plan->peak_bytes > request.limit_bytes)
                fail_msg("seed %u does not fit %d MiB above its floor", seed, (int)units);
            assert_true((size_t)plan->tier_bytes[0] <= request.links[0].capacity_bytes);
            check_loads(plan);
            recoup_plan_free(plan);
        }
    }
}

/* The fastest plan over every set of blocks that could stay, and every count of slots. */
static double least_seconds(recoup_request request) {
    recoup_profile *profile = NULL;
    assert_ok(model_profile(&sample, &profile));
    double least = HUGE_VAL;
    for (unsigned trial = 0; trial < 3U << sample.call_count; trial++) {
        for (size_t i = 0; i < sample.call_count; i++) {
            profile->calls.at[i].tiers = 1;
            profile->calls.at[i].weights =
                (trial >> i) & 1U ? RC_WEIGHTS_STAYING : RC_WEIGHTS_STREAMED;
        }
        request.streaming.slots = 1 + (int32_t)(trial >> sample.call_count);
        rc_plan *plan = NULL;
        assert_ok(rc_plan_new(profile, &request, &plan));
        if (plan->shown.fits) least = RC_MIN(least, plan->shown.seconds);
        rc_plan_free(plan);
    }
    recoup_profile_free(profile);
    return least;
}

static void test_the_choice_of_weights_is_near_the_best(void **state) {
    (void)state;
    double sum = 0;
    double worst = 0;
    int count = 0;
    FOR_EACH_SEED(seed, 12) {
        uint64_t random = seed;
        model_generate(&sample, seed, 5, 5);
        int64_t bytes = between(&random, 2, 20) * (int64_t)MIB;
        for (size_t i = 0; i < sample.call_count; i++) sample.calls[i].weight_bytes = bytes;
        recoup_request request = {.links = {model_link(seed, (size_t)(seed % 2) * 20 * MIB)},
                                  .link_count = 1,
                                  .streaming = {.kind = RECOUP_STREAM_AUTO, .has_home = true}};
        request.limit_bytes =
            totals_of(&sample, request).peak_bytes + (bytes * between(&random, 1, 8) / 2);
        double gap = (totals_of(&sample, request).seconds / least_seconds(request)) - 1;
        sum += gap;
        worst = RC_MAX(worst, gap);
        count++;
    }
    print_message("mean gap %.2f%%, worst %.2f%%\n", 100 * sum / count, 100 * worst);
    assert_true(sum / count <= 0.02);
}

static void test_each_allocation_may_fail(void **state) {
    (void)state;
    recoup_request request = write_case(RECOUP_STREAM_AUTO, 3);
    request.limit_bytes = FLOOR_BYTES + (3 * WEIGHT_BYTES);
    sample.call_count = 4;
    recoup_profile *profile = NULL;
    assert_ok(model_profile(&sample, &profile));
    for (long countdown = 0, left = -1; left < 0; countdown++) {
        recoup_plan *plan = NULL;
        rc_fail_allocation(countdown);
        recoup_status status = recoup_plan_new(profile, &request, &plan);
        left = rc_fail_allocation(-1);
        assert_int_equal(status, left < 0 ? RECOUP_NO_MEMORY : RECOUP_OK);
        recoup_plan_free(plan);
    }
    recoup_profile_free(profile);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_weights_are_no_part_of_a_plan_that_does_not_stream),
        cmocka_unit_test(test_a_second_slot_hides_all_loads_but_the_first),
        cmocka_unit_test(test_the_floor_has_one_slot_and_waits_for_every_load),
        cmocka_unit_test(test_a_slow_link_sets_the_pace),
        cmocka_unit_test(test_weights_that_are_all_streamed_get_two_slots),
        cmocka_unit_test(test_as_many_blocks_stay_as_fit_and_they_are_spread),
        cmocka_unit_test(test_weights_and_values_compete_for_the_device),
        cmocka_unit_test(test_a_block_without_room_for_a_home_stays),
        cmocka_unit_test(test_a_value_is_fetched_early_enough_to_queue_behind_weights),
        cmocka_unit_test(test_calls_of_one_block_share_its_weights),
        cmocka_unit_test(test_every_limit_from_the_floor_up_is_met),
        cmocka_unit_test(test_the_choice_of_weights_is_near_the_best),
        cmocka_unit_test(test_each_allocation_may_fail),
    };
    return run_chosen_tests(tests);
}
