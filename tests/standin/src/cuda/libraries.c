/* The few calls of cuBLAS and cuDNN that must answer. The Makefile has all the others return
 * success. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Parameters are named to document each call, and C11 needs the names. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

int standin_library_launch(void);

static char anything[256];

#define MAKES(name)                                                                                \
    int name(void **made) {                                                                        \
        *made = anything;                                                                          \
        return 0;                                                                                  \
    }
#define LAUNCHES(name)                                                                             \
    int name(void) { return standin_library_launch(); }

// clang-format off
MAKES(cublasCreate_v2)
MAKES(cublasLtCreate)
MAKES(cudnnCreate)
MAKES(cublasLtMatmulDescCreate)
MAKES(cublasLtMatrixLayoutCreate)
MAKES(cublasLtMatmulPreferenceCreate)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cudnnBackendExecute)
// clang-format on

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *count) {
    enum { RESULT_BYTES = 96 };
    memset(results, 0, RESULT_BYTES);
    *count = 1;
    return 0;
}

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}
int cublasGetPointerMode_v2(void *handle, int *mode) {
    *mode = 0;
    return 0;
}
int cudnnBackendCreateDescriptor(int kind, void **made) {
    *made = malloc(1);
    return 0;
}
int cudnnBackendDestroyDescriptor(void *descriptor) {
    free(descriptor);
    return 0;
}

/* Each heuristic finds one engine, which has no notes or knobs and needs no workspace. */
int cudnnBackendGetAttribute(void *descriptor, int attribute, int type, int64_t wanted,
                             int64_t *count, void *values) {
    enum { INT64 = 3, INT32 = 23, HEURISTIC_RESULTS = 202, CONFIGURED_ENGINE = 300 };
    if (type == INT64 && values && wanted) *(int64_t *)values = 0;
    if (type == INT32 && values && wanted) *(int32_t *)values = 0;
    if (count)
        *count = type == INT64 || attribute == HEURISTIC_RESULTS || attribute == CONFIGURED_ENGINE;
    return 0;
}

/* Batch norm needs no workspace either. The size comes after 5, 8 or 10 other parameters. */
#define THREE(x) void *x##1, void *x##2, void *x##3
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(THREE(a), void *b, void *c,
                                                         size_t *bytes) {
    *bytes = 0;
    return 0;
}
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(THREE(a), THREE(b), void *c, void *d,
                                                             size_t *bytes) {
    *bytes = 0;
    return 0;
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(THREE(a), THREE(b), THREE(c), void *d,
                                                      size_t *bytes) {
    *bytes = 0;
    return 0;
}
