#!/bin/bash
# guest.sh: run a shell script as root in a small QEMU guest, on a real Linux kernel.
#
# usage: guest.sh [options] SCRIPT        ("-": standard input)
#   -s SOCKET   mount the 9P server on this Unix socket at /mnt, with the kernel's client
#   -V VERSION  for that mount: 9p2000.L (default), 9p2000.u or 9p2000
#   -o OPTIONS  more options for it, such as aname=v9fs,msize=65536
#   -r          run in the host's root, in the current directory, with cgroup v2 alone.
#               The root is shared read-only; what the guest writes stays in its memory
#   -i VERSION  as -r, but run the script as a service of the host's systemd, with cgroup v1 or v2.
#               Nothing else runs but the journal, and the usual targets are empty
#   -x PROGRAM  without -r, where all else is busybox: copy this program and its
#               libraries in, as /host/NAME (repeatable)
#   -c CPUS     default 1
#   -m MIB      memory (default 256, or 1024 with -r)
#   -t SECONDS  limit for the whole run, boot included (default 120)
#   -a ACCEL    auto (default), kvm or tcg; auto uses KVM if a trial boot works
#   -v          print the guest's console to stderr afterwards
#   -k          run nothing; print the kernel's path, with its modules in ../lib/modules
#
# Prints the script's stdout and stderr, merged, as they come.
# Exit status: the script's; 124 on timeout; 125 if set-up, boot or mount failed.
#
# The guest has no network but its own loopback. 9P travels over a virtio-serial port
# (trans=fd), so there is one connection per run.
#
# Debian packages (amd64): qemu-system-x86 busybox-static cpio kmod xz-utils,
# and a kernel with the 9p modules: linux-image-amd64. The kernel need not be
# installed: if none is, its package is fetched once with "apt-get download"
# and unpacked into the cache.
#
# Environment:
#   UEM_GUEST_KERNEL_ROOT  tree holding boot/vmlinuz-* and lib/modules/*
#   UEM_GUEST_CACHE        default: ${XDG_CACHE_HOME:-~/.cache}/uemfs-guest
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

die() { echo "guest: $*" >&2; exit 125; }
usage() { sed -n '4,22s/^# \{0,1\}//p' "$0" >&2; exit 125; }
trap 'die "set-up failed at line $LINENO"' ERR

version=9p2000.L options='' limit=120 accel=auto verbose='' programs=()
only_kernel='' socket='' host_root='' systemd='' cpus=1 memory=''
while getopts s:ri:c:m:V:o:x:t:a:vkh flag; do
    case $flag in
        s) socket=$OPTARG ;;
        r) host_root=1 ;;
        i) host_root=1 systemd=$OPTARG ;;
        c) cpus=$OPTARG ;;
        m) memory=$OPTARG ;;
        V) version=$OPTARG ;;
        o) options=$OPTARG ;;
        x) programs+=("$OPTARG") ;;
        t) limit=$OPTARG ;;
        a) accel=$OPTARG ;;
        v) verbose=1 ;;
        k) only_kernel=1 ;;
        *) usage ;;
    esac
done
shift $((OPTIND - 1))
[ $# -eq 1 ] || usage
script=$1
if [ -n "$host_root" ]; then : "${memory:=1024}"; else : "${memory:=256}"; fi
case $version in 9p2000 | 9p2000.u | 9p2000.L) ;; *) die "unknown version: $version" ;; esac
case $systemd in '' | v1 | v2) ;; *) die "unknown version of cgroups: $systemd" ;; esac
case $accel in auto | kvm | tcg) ;; *) die "unknown accelerator: $accel" ;; esac
[[ $limit =~ ^[1-9][0-9]*$ ]] || die "-t needs a positive number of seconds"
[ -z "$socket" ] || [ -S "$socket" ] || die "not a unix socket: $socket"
[ "$script" = - ] || [ -r "$script" ] || die "cannot read $script"
for tool in qemu-system-x86_64 busybox cpio modprobe depmod xz; do
    command -v $tool >/dev/null || die "$tool not found; see the packages named in $0"
done
busybox=$(command -v busybox)
if ldd "$busybox" >/dev/null 2>&1; then die "$busybox is not static; install busybox-static"; fi

cache=${UEM_GUEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/uemfs-guest}
cache=$cache/2 # the number changes with the set of modules that are kept
mkdir -p "$cache"
work=$(mktemp -d)
qemu_pid=''
cleanup() {
    if [ -n "$qemu_pid" ]; then kill "$qemu_pid" 2>/dev/null || true; wait; fi
    rm -rf "$work"
}
trap cleanup EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

# Sets root and release to the newest kernel under $1 that has the 9p module.
find_kernel() {
    local image
    while read -r image; do
        root=$1 release=${image##*/vmlinuz-}
        if [ -r "$image" ] && compgen -G "$root/lib/modules/$release/kernel/fs/9p/9p.ko*" >/dev/null; then
            return 0
        fi
    done < <(compgen -G "$1/boot/vmlinuz-*" | sort -rV)
    return 1
}

fetch_kernel() {
    local package
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-/ && !n++ {print $2}') || true
    [ -n "$package" ] || die "apt does not know linux-image-amd64; run apt-get update"
    echo "guest: fetching $package into $cache" >&2
    (cd "$work" && apt-get -qq download "$package") >"$work/apt.log" 2>&1 ||
        die "cannot download $package: $(cat "$work/apt.log")"
    rm -rf "$cache/kernel" "$cache/kernel.new"
    dpkg-deb -x "$work/$package"_*.deb "$cache/kernel.new"
    [ -e "$cache/kernel.new/lib" ] || ln -s usr/lib "$cache/kernel.new/lib"
    # Keep only the module families that the guest can need.
    find "$cache/kernel.new" -name '*.ko*' ! -path '*/9p/*' ! -name 'virtio*' \
        ! -path '*/netfs/*' ! -path '*/fscache/*' ! -path '*/overlayfs/*' \
        ! -path '*/fuse/*' ! -name '*failover*' ! -name 'pvpanic*' -delete
    mv "$cache/kernel.new" "$cache/kernel"
}

exec 9>"$cache/lock"
flock 9
if [ -n "${UEM_GUEST_KERNEL_ROOT:-}" ]; then
    find_kernel "$UEM_GUEST_KERNEL_ROOT" || die "no kernel with 9p modules in $UEM_GUEST_KERNEL_ROOT"
elif ! find_kernel / && ! find_kernel "$cache/kernel"; then
    fetch_kernel
    find_kernel "$cache/kernel" || die "the fetched kernel has no 9p modules"
fi
[ -e "$root/lib/modules/$release/modules.dep.bin" ] || depmod -b "$root" "$release" 2>/dev/null
if [ -n "$only_kernel" ]; then echo "$root/boot/vmlinuz-$release"; exit; fi

qemu=(qemu-system-x86_64 -m "$memory" -smp "$cpus" -nodefaults -no-user-config -nic none
    -display none -no-reboot -kernel "$root/boot/vmlinuz-$release")

# /dev/kvm can exist and still not run a guest (nested virtualisation), so try
# it, once per host boot: a kernel with no root file system must reach its panic.
if [ "$accel" = auto ]; then
    accel=tcg
    if [ -w /dev/kvm ]; then
        verdict=$cache/accel-$(cat /proc/sys/kernel/random/boot_id)
        if [ ! -s "$verdict" ]; then
            timeout -k 1 8 "${qemu[@]}" -accel kvm -cpu host -serial "file:$work/trial" \
                -append 'console=ttyS0 quiet panic=-1' </dev/null >/dev/null 2>&1 || true
            if grep -qs 'Unable to mount root' "$work/trial"; then echo kvm; else echo tcg; fi >"$verdict"
        fi
        accel=$(cat "$verdict")
    fi
fi
exec 9>&-
if [ "$accel" = kvm ]; then qemu+=(-accel kvm -cpu host); else qemu+=(-accel tcg); fi

tree=$work/tree
mkdir -p "$tree"/{bin,host,dev,proc,sys,mnt,tmp,modules}
cp "$busybox" "$tree/bin/busybox"
for program in "${programs[@]}"; do
    path=$(type -P "$program") || die "no such program: $program"
    cp -L "$path" "$tree/host/"
    while read -r library; do
        cp -L --parents "$library" "$tree"
    done < <(ldd "$path" 2>/dev/null | grep -o '/[^ ]*' || true)
done
cat -- "$script" >"$tree/script"
modules=(virtio_pci virtio_console 9p)
qemu+=(-device virtio-serial-pci)
if [ -n "$socket" ]; then
    printf '%s' "trans=fd,rfdno=5,wfdno=6,version=$version${options:+,$options}" >"$tree/options"
    modules+=(9pnet_fd)
    # QEMU tries this path until it appears, which is when the guest is about to mount.
    if qemu-system-x86_64 -help | grep reconnect-ms >/dev/null; then again=reconnect-ms=100; else again=reconnect=1; fi
    qemu+=(-chardev "socket,id=ninep,path=${work//,/,,}/ninep,$again"
        -device virtserialport,chardev=ninep,name=ninep)
fi
if [ -n "$host_root" ]; then
    printf '%s' "$PWD" >"$tree/directory"
    modules+=(9pnet_virtio overlay fuse)
    qemu+=(-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap)
fi
command_line='console=ttyS0 quiet panic=-1 cryptomgr.notests no_timer_check'
# These save time under emulation. At fixed addresses, QEMU translates a program's code once and
# not for each process. Without the TSC, each look at the clock would go to an emulated device.
command_line+=' norandmaps nokaslr tsc=reliable mitigations=off init_on_alloc=0 nowatchdog'
if [ -n "$systemd" ]; then
    command_line+=" systemd.unified_cgroup_hierarchy=$((${systemd#v} - 1))"
    mkdir "$tree/units"
    cp /lib/systemd/system/systemd-journald.socket "$tree/units"
    printf '%s\n' [Unit] DefaultDependencies=no [Service] Type=notify TimeoutSec=infinity \
        ExecStart=/lib/systemd/systemd-journald StandardOutput=null FileDescriptorStoreMax=64 \
        >"$tree/units/systemd-journald.service"
    for target in sysinit basic multi-user network-online remote-fs; do
        echo '[Unit]' >"$tree/units/$target.target"
    done
    printf '%s\n' [Unit] Wants=script.service >"$tree/units/default.target"
    cat >"$tree/units/script.service" <<UNIT
[Unit]
Wants=systemd-journald.socket systemd-journald.service
After=systemd-journald.service
[Service]
WorkingDirectory=${PWD//%/%%}
Environment=HOME=/root LANG=C.UTF-8
ExecStart=/bin/sh -c 'sh /run/script >/run/output 2>&1; \\
    echo guest-status=\$\$? >/dev/ttyS0; busybox reboot -f'
UNIT
fi
n=10
while read -r module; do
    n=$((n + 1))
    case $module in
        *.xz) xz -dc "$module" ;;
        *) cat "$module" ;;
    esac >"$tree/modules/$n.ko"
done < <(modprobe -C /dev/null -d "$root" -S "$release" --show-depends -a \
    "${modules[@]}" | awk '$1 == "insmod" && !seen[$2]++ {print $2}')

cat >"$tree/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
ln -s /proc/self/fd /dev/fd
for module in /modules/*.ko; do insmod "$module"; done

finish() { echo "guest-status=$1"; reboot -f; }
port() {
    for _ in $(seq 200); do
        name=$(grep -lx "$1" /sys/class/virtio-ports/*/name 2>/dev/null)
        if [ -n "$name" ]; then name=${name%/name}; echo "/dev/${name##*/}"; return 0; fi
        sleep 0.05
    done
    return 1
}
output=$(port output) || finish no-ports
ip link set lo up

root=''
if [ -e /directory ]; then
    root=/merged
    mkdir /lower /scratch $root
    mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /lower &&
        mount -t tmpfs scratch /scratch && mkdir /scratch/upper /scratch/work &&
        mount -t overlay -o lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work root $root &&
        mount -t proc proc $root/proc && mount -t sysfs sys $root/sys &&
        { [ -e /units ] || mount -t cgroup2 cgroup2 $root/sys/fs/cgroup; } &&
        mount -t tmpfs run $root/run &&
        mkdir -p /dev/pts /dev/shm $root/mnt && mount -o bind /dev $root/dev &&
        mount -t devpts pts $root/dev/pts && mount -t tmpfs shm $root/dev/shm ||
        finish root-failed
    cp /script $root/run/script
fi

if [ -e /options ]; then
    ninep=$(port ninep) || finish no-ports
    exec 3<>"$ninep"
    # trans=fd cannot use a virtio port directly (EINVAL), so relay it through pipes.
    mkfifo /replies /requests
    exec 5<>/replies 6<>/requests
    echo guest-connects
    # Until QEMU has connected, writing to the port blocks and reading it gives EOF.
    while :; do dd bs=64k 2>/dev/null; sleep 0.05; done 0<&3 >/replies &
    dd bs=64k </requests >&3 &
    mount -t 9p -o "$(cat /options)" server $root/mnt || finish mount-failed
    exec 3>&- 5>&- 6>&-
fi

if [ -e /units ]; then
    # The host's units and generators would look for its disks and start its services.
    rm -rf $root/etc/systemd/system $root/.dockerenv
    cp -r /units $root/etc/systemd/system
    ln -s "$output" $root/run/output
    exec switch_root $root /usr/bin/env SYSTEMD_UNIT_PATH=/etc/systemd/system \
        SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none /lib/systemd/systemd
elif [ -n "$root" ]; then
    set -- chroot $root /usr/bin/env -C "$(cat /directory)" HOME=/root LANG=C.UTF-8 \
        PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin /bin/sh /run/script
else
    set -- sh /script
fi
"$@" </dev/null >"$output" 2>&1
finish $?
INIT
chmod +x "$tree/init"
(cd "$tree" && find . | cpio --quiet -o -H newc -R 0:0) >"$work/initrd"

: >"$work/output"
timeout -k 2 "$limit" "${qemu[@]}" -initrd "$work/initrd" \
    -append "$command_line" \
    -serial "file:$work/console" \
    -chardev "file,id=output,path=$work/output" -device virtserialport,chardev=output,name=output \
    </dev/null 2>"$work/qemu.log" &
qemu_pid=$!
tail -c +1 -s 0.05 -f --pid="$qemu_pid" "$work/output" &
if [ -n "$socket" ]; then
    # No sooner, since a server drops a connection that is slow to attach, and a boot can be slow.
    until grep -qs guest-connects "$work/console"; do
        kill -0 "$qemu_pid" 2>/dev/null || exit 0
        sleep 0.1
    done && ln -s "$(realpath "$socket")" "$work/ninep" &
fi
qemu_status=0
wait "$qemu_pid" || qemu_status=$?
qemu_pid=''
wait

status=$(sed -n 's/.*guest-status=\([a-z0-9-]*\).*/\1/p' "$work/console" 2>/dev/null || true)
if [ -n "$verbose" ] || ! [[ $status =~ ^[0-9]+$ ]]; then
    { echo "guest: kernel $release, $accel"; cat "$work/qemu.log" "$work/console" 2>/dev/null || true; } >&2
fi
if [[ $status =~ ^[0-9]+$ ]]; then exit "$status"; fi
case $qemu_status in 124 | 137) echo "guest: timed out after $limit s" >&2; exit 124 ;; esac
die "${status:-the guest did not finish}"
