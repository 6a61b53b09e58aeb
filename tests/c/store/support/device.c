#include "support/device.h"

#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef _WIN32
#define posix_memalign(data, alignment, bytes) !(*(data) = _aligned_malloc(bytes, alignment))
#define free_aligned _aligned_free
#else
#define free_aligned free
#endif

/* Every value is a window onto one pool of noise. */
enum { WINDOWS = 65536, NOISE_BYTES = LARGEST_VALUE_BYTES + WINDOWS, SCRIBBLE = 0xEE };

typedef struct block {
    char *data;
    size_t bytes;
    void *stream;
    bool taken;
    struct block *next;
} block;

typedef struct check {
    const void *found, *expected;
    size_t bytes;
    atomic_bool failed;
    struct check *next;
} check;

struct test_device {
    bool on_cuda;
    rc_cuda cuda;
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define FIELD(name, symbol, parameters) rc_result(*name) parameters;
    TEST_DRIVER_CALLS(FIELD)
    const standin_controls *standin;
    rc_stream streams[DEVICE_STREAMS];
    void *readouts[DEVICE_STREAMS]; /* pinned; a check copies its span here */
    void *noise;
    size_t noise_words; /* made so far */
    block *blocks;
    check *checks;
    char problem[200];
};

/* Without this the test itself cannot go on. */
static void require(bool condition, const char *what) {
    if (condition) return;
    (void)fprintf(stderr, "the test device failed: %s\n", what);
    abort();
}
#define MUST(call) require((call) == 0, #call)

static void *find_symbol(const char *name) {
    char path[RC_PATH_BYTES];
    bool is_named = rc_os_variable("RECOUP_CUDA_DRIVER", path, sizeof path);
    const char *cause = NULL;
    void *library = rc_os_load_library(is_named ? path : rc_os_cuda_driver, &cause);
    return library ? rc_os_find_symbol(library, name) : NULL;
}

const standin_controls *find_standin(void) { return find_symbol("standin"); }

int last_cuda_device(void) {
    rc_result (*initialize)(unsigned) = find_symbol("cuInit");
    rc_result (*count_devices)(int *) = find_symbol("cuDeviceGetCount");
    int count = 0;
    if (!initialize || !count_devices || initialize(0) || count_devices(&count)) return RECOUP_CPU;
    return count - 1;
}

static void enter(test_device *device) {
    if (device->standin) device->standin->exempt(true);
    if (device->on_cuda) MUST(rc_cuda_enter(&device->cuda));
}

static void leave(test_device *device) {
    if (device->on_cuda) rc_cuda_leave(&device->cuda);
    if (device->standin) device->standin->exempt(false);
}

static void open_cuda(test_device *device, int ordinal) {
    MUST(rc_cuda_open(&device->cuda, ordinal));
#define LOAD(name, symbol, parameters) device->name = find_symbol(#symbol);
    TEST_DRIVER_CALLS(LOAD)
    device->standin = find_standin();
    enter(device);
    MUST(device->cuda.cuMemHostAlloc(&device->noise, NOISE_BYTES, 0));
    for (int i = 0; i < DEVICE_STREAMS; i++) {
        if (i) MUST(device->cuda.cuStreamCreate(&device->streams[i], RC_CU_STREAM_NON_BLOCKING));
        MUST(device->cuda.cuMemHostAlloc(&device->readouts[i], LARGEST_VALUE_BYTES, 0));
    }
    leave(device);
}

test_device *device_new(int ordinal) {
    test_device *device = calloc(1, sizeof *device);
    require(device, "calloc");
    device->on_cuda = ordinal != RECOUP_CPU;
    if (device->on_cuda) {
        open_cuda(device, ordinal);
    } else {
        device->noise = malloc(NOISE_BYTES);
        require(device->noise, "malloc");
    }
    return device;
}

void device_free(test_device *device) {
    (void)device_finish(device);
    enter(device);
    while (device->blocks) {
        block *gone = device->blocks;
        device->blocks = gone->next;
        if (device->on_cuda) MUST(device->cuMemFree((uintptr_t)gone->data));
        if (!device->on_cuda) free_aligned(gone->data);
        free(gone);
    }
    for (int i = 0; device->on_cuda && i < DEVICE_STREAMS; i++) {
        if (device->streams[i]) (void)device->cuda.cuStreamDestroy(device->streams[i]);
        MUST(device->cuda.cuMemFreeHost(device->readouts[i]));
    }
    if (device->on_cuda) MUST(device->cuda.cuMemFreeHost(device->noise));
    if (!device->on_cuda) free(device->noise);
    leave(device);
    rc_cuda_close(&device->cuda);
    free(device);
}

void *device_stream(test_device *device, int index) { return device->streams[index]; }

/* --- Memory ---------------------------------------------------------------------------------- */

static void scribble(test_device *device, rc_span span) {
    if (!span.bytes) return;
    if (!device->on_cuda) {
        memset(span.data, SCRIBBLE, span.bytes);
        return;
    }
    enter(device);
    MUST(device->cuMemsetD8Async((uintptr_t)span.data, SCRIBBLE, span.bytes, span.stream));
    leave(device);
}

static block *add_block(test_device *device, void *stream, size_t bytes) {
    void *data = NULL;
    if (device->on_cuda) {
        rc_device_address address = 0;
        enter(device);
        MUST(device->cuMemAlloc(&address, bytes));
        leave(device);
        memcpy((void *)&data, &address, sizeof data);
    } else {
        MUST(posix_memalign(&data, RC_PAGE_BYTES, bytes));
    }
    block *made = malloc(sizeof *made);
    require(made, "malloc");
    *made = (block){.data = data, .bytes = bytes, .stream = stream, .next = device->blocks};
    device->blocks = made;
    return made;
}

rc_span device_allocate(test_device *device, int stream_index, size_t bytes, size_t page_offset) {
    void *stream = device->streams[stream_index];
    size_t needed_bytes = rc_round_up(page_offset + bytes + 1, RC_PAGE_BYTES);
    block *best = NULL;
    for (block *one = device->blocks; one; one = one->next) {
        bool fits = !one->taken && one->stream == stream && one->bytes >= needed_bytes;
        if (fits && (!best || one->bytes < best->bytes)) best = one;
    }
    if (!best) best = add_block(device, stream, needed_bytes);
    best->taken = true;
    rc_span span = {best->data + page_offset, bytes, stream};
    scribble(device, span);
    return span;
}

void device_release(test_device *device, rc_span span) {
    scribble(device, span);
    for (block *one = device->blocks; one; one = one->next)
        if ((uintptr_t)span.data - (uintptr_t)one->data < one->bytes) one->taken = false;
}

/* --- Kernels --------------------------------------------------------------------------------- */

static char *bytes_of_seed(test_device *device, unsigned seed, size_t bytes) {
    require(bytes <= LARGEST_VALUE_BYTES, "the value is too large");
    for (; device->noise_words * sizeof(uint64_t) < WINDOWS + bytes; device->noise_words++) {
        uint64_t word = (device->noise_words + 1) * 0x9E3779B97F4A7C15U;
        ((uint64_t *)device->noise)[device->noise_words] = word * (word >> 32U);
    }
    return (char *)device->noise + (seed % WINDOWS);
}

static void take_a_while(void *unused) {
    (void)unused;
    (void)usleep(300);
}

void device_fill(test_device *device, rc_span span, unsigned seed) {
    if (!span.bytes) return;
    if (!device->on_cuda) {
        memcpy(span.data, bytes_of_seed(device, seed, span.bytes), span.bytes);
        return;
    }
    enter(device);
    /* A real device would otherwise keep up with the host, and hide a missing wait. */
    if (!device->standin && seed % 4 == 0)
        MUST(device->cuda.cuLaunchHostFunc(span.stream, take_a_while, NULL));
    MUST(rc_cuda_copy(&device->cuda, RC_IN, bytes_of_seed(device, seed, span.bytes), span.data,
                      span.bytes, span.stream));
    leave(device);
}

static void *readout_of(const test_device *device, const void *stream) {
    int index = 0;
    while (device->streams[index] != stream) require(++index < DEVICE_STREAMS, "a stream");
    return device->readouts[index];
}

void device_copy(test_device *device, rc_span to, rc_span from) {
    if (!to.bytes) return;
    if (!device->on_cuda) {
        memcpy(to.data, from.data, to.bytes);
        return;
    }
    void *readout = readout_of(device, to.stream);
    enter(device);
    MUST(rc_cuda_copy(&device->cuda, RC_OUT, readout, from.data, to.bytes, to.stream));
    MUST(rc_cuda_copy(&device->cuda, RC_IN, readout, to.data, to.bytes, to.stream));
    leave(device);
}

static void compare(void *argument) {
    check *one = argument;
    atomic_store(&one->failed, memcmp(one->found, one->expected, one->bytes) != 0);
}

void device_expect(test_device *device, rc_span span, unsigned seed) {
    if (!span.bytes) return;
    check *one = malloc(sizeof *one);
    require(one, "malloc");
    *one = (check){span.data, bytes_of_seed(device, seed, span.bytes), span.bytes, false,
                   device->checks};
    device->checks = one;
    if (!device->on_cuda) {
        compare(one);
        return;
    }
    void *readout = readout_of(device, span.stream);
    one->found = readout;
    enter(device);
    MUST(rc_cuda_copy(&device->cuda, RC_OUT, readout, span.data, span.bytes, span.stream));
    MUST(device->cuda.cuLaunchHostFunc(span.stream, compare, one));
    leave(device);
}

void device_launch(test_device *device, void *stream, void (*run)(void *), void *argument,
                   const standin_access *accesses, size_t access_count) {
    if (!device->on_cuda) {
        run(argument);
        return;
    }
    require(device->standin, "only the stand-in runs C functions as kernels");
    enter(device);
    MUST(device->standin->launch(stream, run, argument, accesses, access_count));
    leave(device);
}

const char *device_finish(test_device *device) {
    enter(device);
    for (int i = 0; device->on_cuda && i < DEVICE_STREAMS; i++)
        MUST(device->cuda.cuStreamSynchronize(device->streams[i]));
    leave(device);

    device->problem[0] = '\0';
    while (device->checks) {
        check *one = device->checks;
        device->checks = one->next;
        if (atomic_load(&one->failed))
            (void)snprintf(device->problem, sizeof device->problem,
                           "a value of %zu bytes came back wrong", one->bytes);
        free(one);
    }
    if (device->standin && device->standin->counts().misuses) {
        standin_counts counts = device->standin->counts();
        (void)snprintf(device->problem, sizeof device->problem, "%s", counts.first_misuse);
        device->standin->forget_misuses();
    }
    return device->problem;
}
