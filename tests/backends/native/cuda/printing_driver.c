// The functions of the CUDA driver that plait calls. Each prints its arguments.
#include <stdio.h>
#include <string.h>

typedef unsigned long Word;
static char pinned[] = "junk";

static int init(unsigned flags) { return !printf("init %u\n", flags); }
static int get_device(int *device, int index) { return !(*device = 100 + index); }
static int push(Word context) { return !printf("push %#lx\n", context); }
static int pop(Word *context) { return !printf("pop\n"); }
static int wait(Word stream) { return !printf("wait %#lx\n", stream); }
static int map(char **on_device, char *address) { return !(*on_device = address + 1); }

static int retain(Word *context, int device) {
  *context = 0xc0;
  return !printf("retain %d\n", device);
}

static int allocate(char **address, Word size, unsigned flags) {
  *address = pinned;
  return !printf("allocate %lu %u\n", size, flags);
}

static int load(Word *module, const char *image) {
  *module = 0xd0;
  printf("load %s\n", image);
  return strcmp(image, "some PTX") ? 218 : 0;
}

static int get_function(Word *function, Word module, const char *name) {
  *function = 0xf0;
  return !printf("function %#lx %s\n", module, name);
}

static int launch(Word function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                  unsigned tz, unsigned shared, Word stream, Word **parameters, Word extra) {
  printf("launch %#lx grid %u %u %u block %u %u %u ", function, x, y, z, tx, ty, tz);
  return !printf("shared %u stream %#lx parameters %lu %lu extra %lu\n", shared, stream,
                 *parameters[0], *parameters[1], extra);
}

static const struct {
  const char *name;
  void *function;
} TABLE[] = {
    {"cuInit", init},
    {"cuDeviceGet", get_device},
    {"cuDevicePrimaryCtxRetain", retain},
    {"cuCtxPushCurrent", push},
    {"cuCtxPopCurrent", pop},
    {"cuMemHostAlloc", allocate},
    {"cuMemHostGetDevicePointer", map},
    {"cuModuleLoadData", load},
    {"cuModuleGetFunction", get_function},
    {"cuLaunchKernel", launch},
    {"cuStreamSynchronize", wait},
};

int cuGetProcAddress_v2(const char *name, void **function) {
  *function = NULL;
  for (size_t i = 0; i < sizeof TABLE / sizeof *TABLE; i++)
    if (!strcmp(name, TABLE[i].name)) *function = TABLE[i].function;
  return 0;
}
