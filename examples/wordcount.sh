#!/bin/sh
# usage: wordcount.sh DIRECTORY
#
# Count the words in a directory's Python files on two nodes, and check the sum against wc.
# Only cat and echo touch the cluster. `make demo` starts one and runs this in it.
set -eu
: "${UEM_ROOT:?is not set; run this inside uem up, on a machine with /dev/fuse}"
cd "${1:?name a directory}"
export LC_ALL=C

files=$(mktemp)
trap 'rm -f "$files"' EXIT
find . -name site-packages -prune -o -type f -name '*.py' -print0 > "$files"

echo 'The cluster:'
cat "$UEM_ROOT"/nodes/*/status

# The path says what the job needs. Reading clone reserves it, and gives the job's id.
wanted=cloud/os=mos/lwkcpus=12/num=2
id=$(cat "$UEM_ROOT/$wanted/clone")
job=$UEM_ROOT/$wanted/$id
echo
echo "Job $id, from $wanted/clone, counts the words in $PWD:"

# The job starts in our directory. Both members get the whole list, and each takes its share.
share='sed -zn "$((UEM_RANK + 1))~${UEM_SIZE}p"'
count='wc -w --files0-from=- | awk "{ words = \$1 } END { print words + 0 }"'
echo "sh echo \$($share | $count) words on \$UEM_NODE" > "$job/ctl"
cat "$files" > "$job/stdin"

counts=$(cat "$job/stdout")
status=$(cat "$job/wait")
cat "$job/stderr" >&2
echo "$counts"

total=$(echo "$counts" | awk '{ sum += $1 } END { print sum }')
expected=$(wc -w --files0-from="$files" | awk '{ words = $1 } END { print words + 0 }')
echo
if [ "$status" != 0 ] || [ "$total" != "$expected" ]; then
    echo "The job gave $total words and status $status, but wc counts $expected." >&2
    exit 1
fi
echo "$total words in all, and wc agrees."
