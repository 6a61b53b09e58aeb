# Builds the stand-in GPU into BUILD, for the torch in the folder SITE. `run` calls this.

# The runtime's own wheel lacks the folder crt/, which Triton's has.
HEADERS := -isystem $(SITE)/nvidia/cu13/include -isystem $(SITE)/triton/backends/nvidia/include \
	-isystem $(SITE)/torch/include
FLAGS := -fPIC -Wall -Wextra $(if $(filter ON,$(WERROR)),-Werror)
CUDA_SOURCES := $(wildcard src/cuda/*.cpp)
OBJECTS := $(CUDA_SOURCES:src/cuda/%.cpp=$(BUILD)/%.o) $(BUILD)/libraries.o $(BUILD)/quiet.o

.PHONY: all flags
.DELETE_ON_ERROR:

all: $(BUILD)/libcuda.so.1 $(BUILD)/follower.so

# For clang-tidy.
flags:
	@echo -std=c++20 $(HEADERS)

# Libraries are renamed into place, since a running process may have the old ones mapped.
$(BUILD)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared $^ -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic-functions -o $@.new
	mv $@.new $@
	ln -sf libcuda.so.1 $(BUILD)/libcuda.so
	ln -sf libcuda.so.1 $(BUILD)/libnvidia-ml.so.1

$(BUILD)/follower.so: $(wildcard src/follower/*) src/standin.h | $(BUILD)/libcuda.so.1
	$(CXX) -std=c++20 -O1 $(FLAGS) $(HEADERS) -shared $(filter %.cpp,$^) \
		-L$(BUILD) -L$(SITE)/torch/lib -lcuda -lc10 -lc10_cuda -ltorch_cpu -o $@.new
	mv $@.new $@

$(BUILD)/%.o: src/cuda/%.cpp $(wildcard src/*.h src/cuda/*.h)
	$(CXX) -std=c++20 -O2 $(FLAGS) $(HEADERS) -c $< -o $@

$(BUILD)/libraries.o: src/cuda/libraries.c
	$(CC) -O2 $(FLAGS) -c $< -o $@

# Each call of cuBLAS and cuDNN that PyTorch makes, and libraries.c leaves out, returns success.
$(BUILD)/quiet.o:
	nm -D --undefined-only $(SITE)/torch/lib/libtorch_cuda.so | \
		grep -oE ' (cublas|cudnn)[A-Za-z0-9_]+' | grep -vE 'Version|Property|String|Name' | \
		sed 's/.*/__attribute__((weak)) int&(void) { return 0; }/' | $(CC) -fPIC -x c -c - -o $@
