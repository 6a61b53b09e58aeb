/* The host's callbacks that concern a whole device: its memory, its stream, and waiting for it. */
#ifndef RECOUP_DEVICE_H
#define RECOUP_DEVICE_H

#include "ext/base/lock.h"

void fill_in_device_callbacks(Ledger *ledger, recoup_host *host);

/* ledger_leave, for the calls that begin and end a step or a forward. Also raises any earlier error
 * from `read_memory`, because the calls that read memory cannot report a failure. */
int leave_step_call(Ledger *ledger, recoup_status status);

#endif
