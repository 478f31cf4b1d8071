// Runs a kernel's per-thread function on the CPU, for each thread of each block of a grid.
//
// A thread is a coroutine that runs until its next barrier. One warp gets as far as it can before
// the next starts, and every other block takes its threads backwards, so a missing barrier shows.
#include <stdlib.h>
#include <ucontext.h>

enum { WARP = 32, MOST_THREADS = 128, STACK_BYTES = 1 << 19 };
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

static ucontext_t scheduler, contexts[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static enum State states[MOST_THREADS];
static int thread, block, block_size;
static void (*entry)(void **);
static void **parameters;

int stand_in_tid(void) { return thread; }
int stand_in_ntid(void) { return block_size; }
int stand_in_ctaid(void) { return block; }

static void pause_at(enum State state) {
  states[thread] = state;
  swapcontext(&contexts[thread], &scheduler);
}

void stand_in_sync_warp(void) { pause_at(AT_WARP_BARRIER); }
void stand_in_sync_block(void) { pause_at(AT_BLOCK_BARRIER); }

static void run_thread(void) {
  entry(parameters);
  pause_at(DONE);
}

// If `count` threads from `first` are all in `state`, makes them ready and returns true.
static int release(int first, int count, enum State state) {
  for (int i = first; i < first + count; i++)
    if (states[i] != state) return 0;
  for (int i = first; i < first + count; i++) states[i] = READY;
  return 1;
}

static int in_turn(int i, int count) { return block % 2 ? count - 1 - i : i; }

// Returns 1 if some threads wait at a barrier that others never reach, and otherwise 0.
int run_grid(void (*function)(void **), void **pointers, int blocks, int threads) {
  entry = function, parameters = pointers, block_size = threads;
  for (block = 0; block < blocks; block++) {
    for (int i = 0; i < threads; i++) {
      getcontext(&contexts[i]);
      contexts[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = STACK_BYTES};
      makecontext(&contexts[i], run_thread, 0);
      states[i] = READY;
    }
    do {
      for (int warp = 0; warp < threads / WARP; warp++) {
        int first = in_turn(warp, threads / WARP) * WARP;
        do {
          for (int lane = 0; lane < WARP; lane++) {
            thread = first + in_turn(lane, WARP);
            if (states[thread] == READY) swapcontext(&scheduler, &contexts[thread]);
          }
        } while (release(first, WARP, AT_WARP_BARRIER));
      }
    } while (release(0, threads, AT_BLOCK_BARRIER));
    if (!release(0, threads, DONE)) return 1;
  }
  return 0;
}
