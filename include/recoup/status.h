/* The version, and how failures are reported. Include recoup.h instead of this. */
#ifndef RECOUP_STATUS_H
#define RECOUP_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef _WIN32
#define RECOUP_API __attribute__((visibility("default")))
#elif defined(RECOUP_EXPORTS)
#define RECOUP_API __declspec(dllexport)
#else
#define RECOUP_API
#endif

#define RECOUP_VERSION "0.1.0"

/* The version of the loaded library, which may differ from this header's. */
RECOUP_API const char *recoup_version(void);

/* The library never aborts or prints. After RECOUP_INVALID, fix the call. After RECOUP_OVER_BUDGET,
 * read recoup_client_shortfall, raise the budget and begin the step again. After any other failure,
 * an unknown one included, give up the step: the next one can run.
 *
 * A tier that is full, or that fails on the way out, costs no step: the value stays on the device.
 */
typedef enum recoup_status {
    RECOUP_OK = 0,
    RECOUP_INVALID,     /* an argument or the order of calls is wrong */
    RECOUP_NO_MEMORY,   /* the library's own bookkeeping could not be allocated */
    RECOUP_FULL,        /* a tier has no room */
    RECOUP_IO,          /* a file or a transfer failed, or bytes came back changed */
    RECOUP_DEVICE,      /* the CUDA driver is missing or reported an error */
    RECOUP_HOST,        /* one of the host's callbacks failed */
    RECOUP_OVER_BUDGET, /* the budget is below the floor */
    RECOUP_LOST,        /* a value cannot be brought back as forward saved it */
} recoup_status;

/* The cause of this thread's latest failure. Valid until its next call into the library. */
RECOUP_API const char *recoup_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
