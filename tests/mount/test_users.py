"""One mount, shared by two users whom every Linux system has."""

import pwd

from tests.mount.mounting import Mount


def as_user(mount, name, script):
    user = pwd.getpwnam(name)
    return mount.sh(script, user=user.pw_uid, group=user.pw_gid, extra_groups=[], cwd="/")


def test_each_caller_acts_as_themselves(site, open_place):
    with Mount(open_place, site.socket("root"), "--allow-other") as mount:
        start = """id=$(cd /; cat "$ROOT/clone"); echo 'sh id -un; cat' > $id/ctl; echo $id"""
        jobs = {name: as_user(mount, name, start).strip() for name in ("daemon", "nobody")}
        for name, other in (("daemon", "nobody"), ("nobody", "daemon")):
            own, theirs = jobs[name], jobs[other]
            assert as_user(mount, name, f"head -n 1 {own}/stdout") == f"{name}\n"
            tries = f"! cat {theirs}/log/stdout; ! echo > {theirs}/stdin"
            printed = as_user(mount, name, f"{tries}; ! echo kill > {theirs}/ctl")
            assert printed.count("Permission denied") == 3
            assert theirs in as_user(mount, name, "cat errors")
            assert theirs not in (mount / "errors").read_text()
        for name, job in jobs.items():
            assert as_user(mount, name, f"echo eof > {job}/ctl; cat {job}/wait") == "0\n"


def test_a_user_with_no_name_is_refused(site, open_place):
    uid = min(set(range(40_000, 50_000)) - {user.pw_uid for user in pwd.getpwall()})
    with Mount(open_place, site.socket("root"), "--allow-other") as mount:
        assert "Permission denied" in mount.sh("! cat info", user=uid, cwd="/")
