#include "plan/price.h"

#include "base/memory.h"
#include "graph/graph.h"
#include "plan/timeline.h"

int64_t rc_capacity_bytes(const recoup_link *link) {
    return (int64_t)RC_MIN(link->capacity_bytes, (size_t)RC_MAX_GRAPH_BYTES);
}

int64_t rc_ample_bytes(const recoup_link *link) {
    size_t scarce_bytes = link->frugal ? RC_MIN(link->scarce_bytes, link->capacity_bytes) : 0;
    return (int64_t)RC_MIN(link->capacity_bytes - scarce_bytes, (size_t)RC_MAX_GRAPH_BYTES);
}

double rc_least_price(const recoup_link *links, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!links[i].frugal && links[i].capacity_bytes) return 0;
    return count ? RC_FIRST_PRICE : 0;
}

int64_t rc_supply_bytes(const recoup_link *links, size_t count, double price) {
    /* If another tier has no price, a frugal tier adds only speed. Only the simulator can judge
     * speed, so all of the frugal tier but its scarce part is offered. */
    double share = 1;
    if (rc_least_price(links, count) > 0)
        share = RC_MAX(price - RC_FIRST_PRICE, 0) / (RC_SCARCE_PRICE - RC_FIRST_PRICE);
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += price >= RC_SCARCE_PRICE ? rc_capacity_bytes(&links[i])
                                          : (int64_t)(share * (double)rc_ample_bytes(&links[i]));
    return bytes;
}

/* The sum of the prices of a link's first `bytes`. */
static double share_of_step(const recoup_link *link, int64_t bytes) {
    if (!link->frugal) return 0;
    double ample = (double)rc_ample_bytes(link);
    double rising = RC_MIN((double)bytes, ample);
    double mean_price = RC_FIRST_PRICE;
    if (rising > 0) mean_price += (RC_SCARCE_PRICE - RC_FIRST_PRICE) * rising / (2 * ample);
    return (rising * mean_price) + (((double)bytes - rising) * RC_SCARCE_PRICE);
}

double rc_plan_cost_seconds(const recoup_plan *plan, const recoup_request *request) {
    /* The priced peak leaves out weights, so that streaming does not look like a saving. */
    double share = request->frugal ? RC_DEVICE_PRICE * (double)rc_value_peak_bytes(plan) : 0;
    for (size_t i = 0; i < request->link_count; i++)
        share += share_of_step(&request->links[i], plan->tier_bytes[i]);
    double loading_seconds = 0;
    for (size_t i = 0; i < plan->load_count; i++)
        loading_seconds += plan->loads[i].until_seconds - plan->loads[i].from_seconds;
    return plan->seconds + (share * plan->plain_seconds) + (RC_TRAFFIC_PRICE * loading_seconds);
}
