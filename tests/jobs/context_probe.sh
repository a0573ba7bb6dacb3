#!/bin/bash
# Prints all that a process inherits, as NAME=VALUE. No value holds a newline.
tr '\n\0' ' \n' < /proc/$$/environ | sed 's/^/env /'
sed -En '2,$s/^Max (.{21}) ([^ ]+) +([^ ]+).*/soft \1=\2\nhard \1=\3/p' /proc/$$/limits | sed 's/ *=/=/'
sed -En 's/^(Umask|Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp|THP_enabled|Cpus_allowed):\s*/\1=/p' /proc/$$/status
for mask in SigBlk SigIgn; do  # less 32 and 33, which the C library keeps for itself
    echo "$mask=$((0x$(sed -n "s/^$mask:\s*//p" /proc/self/status) & ~(3 << 31)))"
done
for file in personality oom_score_adj coredump_filter timerslack_ns; do
    echo "$file=$(< /proc/$$/$file)"
done
for fd in /proc/$$/fd/*; do
    [[ -e $fd && ${fd##*/} != 255 ]] && echo "fd ${fd##*/}=$(stat -Lc %F "$fd")"
done
read -ra stat < /proc/$$/stat
echo "leads group=$((stat[4] == $$))"
echo "leads session=$((stat[5] == $$))"
echo "nice=${stat[18]}"
echo "policy=${stat[40]}"
echo "dumpable=$(stat -c %u /proc/$$/environ)"
echo "directory=$(pwd -P)"
echo "logical directory=$(pwd -L)"
echo "found as=$0"
