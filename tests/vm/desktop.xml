<!-- In the form that `virsh dumpxml` gives a running desktop that virt-install made. -->
<domain type='kvm' id='7'>
  <name>desk</name>
  <memory unit='KiB'>131072</memory>
  <vcpu placement='static' cpuset='2-3' current='1'>2</vcpu>
  <sysinfo type='smbios'>
    <system><entry name='serial'>ds=nocloud;s=a,file=b</entry></system>
    <oemStrings><entry>one</entry></oemStrings>
  </sysinfo>
  <sysinfo type='fwcfg'><entry name='opt/org.example/note'>a,file=b</entry></sysinfo>
  <os>
    <type arch='x86_64' machine='pc-q35-rhel9.4.0'>hvm</type>
    <boot dev='hd'/>
    <bootmenu enable='yes'/>
    <smbios mode='sysinfo'/>
  </os>
  <features>
    <acpi/>
    <hyperv mode='custom'><relaxed state='on'/></hyperv>
  </features>
  <cpu mode='custom' match='exact' check='full'>
    <model fallback='forbid'>Nehalem</model>
    <vendor>Intel</vendor>
    <topology sockets='1' dies='1' clusters='1' cores='1' threads='1'/>
    <feature policy='require' name='pclmuldq'/>
    <feature policy='require' name='a-later-mitigation'/>
    <feature policy='disable' name='lahf_lm'/>
  </cpu>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw' cache='none' detect_zeroes='unmap'/>
      <source file='tiny.img' index='1'/>
      <target dev='vda' bus='virtio'/>
      <serial>root,drive=x</serial>
    </disk>
    <disk type='block' device='cdrom'><target dev='sda' bus='sata'/><readonly/></disk>
    <controller type='virtio-serial' index='0'/>
    <interface type='network'>
      <source network='default' portid='5d744f21-ba4a-4d6e-bdb2-30a35ff3207d' bridge='virbr0'/>
      <model type='e1000e'/>
    </interface>
    <interface type='bridge'><source bridge='br9'/><link state='down'/></interface>
    <serial type='file'><source path='console.log'/><target port='0'/></serial>
    <channel type='unix'>
      <source mode='bind' path='agent.sock'/>
      <target type='virtio' name='org.qemu.guest_agent.0' state='connected'/>
    </channel>
    <input type='tablet' bus='usb'/>
    <input type='keyboard' bus='ps2'/>
    <tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm>
    <graphics type='spice' port='5900' listen='127.0.0.1'><image compression='off'/></graphics>
    <sound model='ich9'/>
    <video><model type='qxl' heads='1' primary='yes'/></video>
    <redirdev bus='usb' type='spicevmc'/>
    <watchdog model='itco' action='reset'/>
    <memballoon model='virtio'/>
    <rng model='virtio'><backend model='random'>/dev/hwrng</backend></rng>
  </devices>
</domain>
