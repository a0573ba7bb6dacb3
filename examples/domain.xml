<?xml version="1.0" encoding="UTF-8"?>
<domain type="kvm">
  <name>worker-%{rank}</name>
  <memory unit="MiB">768</memory>
  <vcpu>1</vcpu>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
    <boot dev="hd"/>
  </os>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2"/>
      <source file="base.qcow2"/>
      <target dev="vda" bus="virtio"/>
    </disk>
    <interface type="user">
      <mac address="%{mac}"/>
      <model type="virtio"/>
    </interface>
    <console type="pty"/>
  </devices>
</domain>
