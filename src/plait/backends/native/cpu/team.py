"""One OpenMP region for a whole native call, however many kernels and loop steps it has.

The calling thread leads: it runs the kernels in order. For each parallel part of one it *posts* a
function, and runs it too. The other threads poll for posts, and join those that are still open.
Every thread claims its work from counters (`driver.claiming`), so the leader can finish a post
alone, and it then waits only for the threads that have joined. A thread that the scheduler has
put aside delays only the barrier at the end of the region.
"""

import struct
from collections.abc import Callable
from functools import cache

from plait.backends.native.cpu import jit
from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.cpu.oversubscription import monitor
from plait.backends.native.cpu.threads import address_of, team_functions
from plait.backends.native.target import Target

_SPINS_BEFORE_YIELD = 4096

# The arguments start with (driver, threads, GOMP_parallel, omp_get_thread_num, omp_get_wtime,
# sched_yield), and the driver's own follow. It is called as `driver(arguments, team)`, and returns
# at most 3. The entry adds four times the microseconds for which the leader waited needlessly.
#
# The team has three groups of fields, 128 bytes apart since different threads write them:
#     0: @post   8: the arguments   16: the driver's result   24: seconds lost   32: when it ended
#    40: the leader's floating-point modes, so that results do not depend on who does the work
#   128: the posts opened and closed, which is odd while one is open, and -1 at the end
#   136: the post's function   144: its table   152: how many threads it has room for
#   256: how many threads have joined it and not yet left
_TEAM = """
define internal double @now(ptr %arguments) nounwind {{
  %at = getelementptr i8, ptr %arguments, i64 32
  %clock = load ptr, ptr %at, align 1
  %time = call double %clock()
  ret double %time
}}

define internal void @relax(ptr %arguments, i64 %spins) nounwind {{
  {pause}
  %is.long = icmp sgt i64 %spins, {spins}
  br i1 %is.long, label %yield, label %done
yield:
  %at = getelementptr i8, ptr %arguments, i64 40
  %function = load ptr, ptr %at, align 1
  call i32 %function()
  br label %done
done:
  ret void
}}

define internal void @post(ptr %team, ptr %function, ptr %table, i64 %size) nounwind {{
entry:
  %arguments.at = getelementptr i8, ptr %team, i64 8
  %lost.at = getelementptr i8, ptr %team, i64 24
  %state.at = getelementptr i8, ptr %team, i64 128
  %function.at = getelementptr i8, ptr %team, i64 136
  %table.at = getelementptr i8, ptr %team, i64 144
  %size.at = getelementptr i8, ptr %team, i64 152
  %joined.at = getelementptr i8, ptr %team, i64 256
  %arguments = load ptr, ptr %arguments.at
  store ptr %function, ptr %function.at
  store ptr %table, ptr %table.at
  store i64 %size, ptr %size.at
  %closed = load atomic i64, ptr %state.at monotonic, align 8
  %open = add i64 %closed, 1
  store atomic i64 %open, ptr %state.at release, align 8
  %start = call double @now(ptr %arguments)
  call void %function(ptr %table, i64 0)
  %finish = call double @now(ptr %arguments)
  atomicrmw add ptr %state.at, i64 1 seq_cst
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%spins.next, %wait]
  %joined = load atomic i64, ptr %joined.at seq_cst, align 8
  %is.done = icmp eq i64 %joined, 0
  br i1 %is.done, label %done, label %wait
wait:
  call void @relax(ptr %arguments, i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %poll
done:
  %was.long = icmp sgt i64 %spins, {spins}
  br i1 %was.long, label %account, label %return
account:
  ; No share of the work is much longer than the leader's, so only the rest of the wait is lost.
  %end = call double @now(ptr %arguments)
  %waited = fsub double %end, %finish
  %worked = fsub double %finish, %start
  %excess = fsub double %waited, %worked
  %is.lost = fcmp ogt double %excess, 0.0
  %more = select i1 %is.lost, double %excess, double 0.0
  %lost = load double, ptr %lost.at
  %lost.next = fadd double %lost, %more
  store double %lost.next, ptr %lost.at
  br label %return
return:
  ret void
}}

define internal void @member(ptr %team) nounwind {{
entry:
  %own.modes = alloca i64
  %arguments.at = getelementptr i8, ptr %team, i64 8
  %result.at = getelementptr i8, ptr %team, i64 16
  %ended.at = getelementptr i8, ptr %team, i64 32
  %state.at = getelementptr i8, ptr %team, i64 128
  %function.at = getelementptr i8, ptr %team, i64 136
  %table.at = getelementptr i8, ptr %team, i64 144
  %size.at = getelementptr i8, ptr %team, i64 152
  %joined.at = getelementptr i8, ptr %team, i64 256
  %arguments = load ptr, ptr %arguments.at
  %number.at = getelementptr i8, ptr %arguments, i64 24
  %number = load ptr, ptr %number.at, align 1
  %worker.short = call i32 %number()
  %worker = zext i32 %worker.short to i64
  %is.leader = icmp eq i64 %worker, 0
  br i1 %is.leader, label %lead, label %help
help:
  %modes = getelementptr i8, ptr %team, i64 40
  {save_modes}(ptr %own.modes)
  {load_modes}(ptr %modes)
  br label %poll
lead:
  %driver = load ptr, ptr %arguments, align 1
  %own = getelementptr i8, ptr %arguments, i64 48
  %result = call i64 %driver(ptr %own, ptr %team)
  store atomic i64 -1, ptr %state.at release, align 8
  store i64 %result, ptr %result.at
  %ended = call double @now(ptr %arguments)
  store double %ended, ptr %ended.at
  ret void
poll:
  %seen = phi i64 [0, %help], [%seen, %wait], [%state, %leave]
  %spins = phi i64 [0, %help], [%spins.next, %wait], [0, %leave]
  %state = load atomic i64, ptr %state.at acquire, align 8
  %is.over = icmp slt i64 %state, 0
  br i1 %is.over, label %return, label %test
test:
  %is.open = trunc i64 %state to i1
  %is.new = icmp ne i64 %state, %seen
  %may.join = and i1 %is.open, %is.new
  br i1 %may.join, label %join, label %wait
wait:
  call void @relax(ptr %arguments, i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %poll
join:
  ; The leader closes and then reads the count, so either it sees this thread or this sees that.
  atomicrmw add ptr %joined.at, i64 1 seq_cst
  %again = load atomic i64, ptr %state.at seq_cst, align 8
  %is.still.open = icmp eq i64 %again, %state
  br i1 %is.still.open, label %joined, label %leave
joined:
  %size = load i64, ptr %size.at
  %has.room = icmp slt i64 %worker, %size
  br i1 %has.room, label %work, label %leave
work:
  %function = load ptr, ptr %function.at
  %table = load ptr, ptr %table.at
  call void %function(ptr %table, i64 %worker)
  br label %leave
leave:
  atomicrmw sub ptr %joined.at, i64 1 release
  br label %poll
return:
  {load_modes}(ptr %own.modes)
  ret void
}}

define i64 @{entry}(ptr %arguments) nounwind {{
entry:
  %team = alloca [384 x i8], align 128
  %given = load {{ptr, i64, ptr}}, ptr %arguments, align 1
  %driver = extractvalue {{ptr, i64, ptr}} %given, 0
  %threads = extractvalue {{ptr, i64, ptr}} %given, 1
  %parallel = extractvalue {{ptr, i64, ptr}} %given, 2
  %is.alone = icmp eq i64 %threads, 1
  br i1 %is.alone, label %alone, label %together
alone:
  %own = getelementptr i8, ptr %arguments, i64 48
  %only = call i64 %driver(ptr %own, ptr null)
  ret i64 %only
together:
  %arguments.at = getelementptr i8, ptr %team, i64 8
  %result.at = getelementptr i8, ptr %team, i64 16
  %lost.at = getelementptr i8, ptr %team, i64 24
  %ended.at = getelementptr i8, ptr %team, i64 32
  %state.at = getelementptr i8, ptr %team, i64 128
  %joined.at = getelementptr i8, ptr %team, i64 256
  store ptr @post, ptr %team
  store ptr %arguments, ptr %arguments.at
  store double 0.0, ptr %lost.at
  store i64 0, ptr %state.at
  store i64 0, ptr %joined.at
  %modes = getelementptr i8, ptr %team, i64 40
  {save_modes}(ptr %modes)
  %count = trunc i64 %threads to i32
  call void %parallel(ptr @member, ptr %team, i32 %count, i32 0)
  %end = call double @now(ptr %arguments)
  %ended = load double, ptr %ended.at
  %barrier = fsub double %end, %ended
  %lost = load double, ptr %lost.at
  %seconds = fadd double %lost, %barrier
  %scaled = fmul double %seconds, 1.0e6
  %microseconds = fptosi double %scaled to i64
  %high = shl i64 %microseconds, 2
  %result = load i64, ptr %result.at
  %both = or i64 %high, %result
  ret i64 %both
}}
{declarations}
"""
# The instructions that differ between processors. The modes include flushing denormals to zero.
_X86 = {
    "pause": "call void @llvm.x86.sse2.pause()",
    "save_modes": "call void @llvm.x86.sse.stmxcsr",
    "load_modes": "call void @llvm.x86.sse.ldmxcsr",
    "declarations": """declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)""",
}
_ANY_PROCESSOR = {
    "pause": "",
    "save_modes": "call void @ignore",
    "load_modes": "call void @ignore",
    "declarations": "define internal void @ignore(ptr %modes) nounwind { ret void }",
}


@cache
def _entry(target: Target) -> Callable[[bytes], int]:
    own = _X86 if target.triple.startswith("x86_64") else _ANY_PROCESSOR
    text = _TEAM.format(entry=ENTRY, spins=_SPINS_BEFORE_YIELD, **own)
    return jit.link(jit.assemble(text, target), target)


class Team:
    """Calls the function `ENTRY(arguments, team)` of some LLVM IR, with threads to help it."""

    def __init__(self, driver: str, target: Target) -> None:
        self._entry, self._driver = _entry(target), jit.link(jit.assemble(driver, target), target)
        self._header = cache(self._packed)
        self._alone = self._packed(1)

    def _packed(self, threads: int) -> bytes:
        return struct.pack("6Q", address_of(self._driver), threads, *team_functions())

    def run(self, arguments: bytes, threads: int) -> int:
        """Return the driver's result. While the cores are oversubscribed, it runs alone."""
        if threads == 1 or monitor.is_oversubscribed():
            return self._entry(self._alone + arguments)
        result = self._entry(self._header(threads) + arguments)
        monitor.record(1e-6 * (result >> 2))
        return result & 3
