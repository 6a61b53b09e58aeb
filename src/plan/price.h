/* How much time memory must save to be worth taking. A price is a share of step time per byte. */
#ifndef RC_PRICE_H
#define RC_PRICE_H

#include "recoup/plan.h"

#define RC_GIB 1073741824.0

/* The price of device memory under a frugal request: 50 GiB must save 1% of the step. */
#define RC_DEVICE_PRICE (0.0002 / RC_GIB)

/* The prices of a frugal link's first byte, and of its scarce bytes. In between the price rises
 * evenly. Many values of a model save the same time, so a flat price would take all of them or none
 * on a slight change in their times. */
#define RC_FIRST_PRICE (0.0005 / RC_GIB)
#define RC_SCARCE_PRICE (0.005 / RC_GIB)

/* A busy link makes compute wait now and then, so this share of its time counts as lost. */
#define RC_TRAFFIC_PRICE 0.02

/* A link's capacity without its scarce part, and with it. Both are capped against overflow. */
int64_t rc_ample_bytes(const recoup_link *link);
int64_t rc_capacity_bytes(const recoup_link *link);

/* How many bytes of these links are worth taking for values that each save `price` or more. */
int64_t rc_supply_bytes(const recoup_link *links, size_t count, double price);

/* The price below which the links supply nothing. */
double rc_least_price(const recoup_link *links, size_t count);

/* A plan's time, with the price of its peak and of its room in the tiers. Plans compare by this. */
double rc_plan_cost_seconds(const recoup_plan *plan, const recoup_request *request);

#endif
