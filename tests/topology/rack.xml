<!-- In the style of NCCL's dump of an NVLink rack: two Grace hosts with the same bus ids, whose
     elements alternate. The second host's last GPU has lost its NVLinks. -->
<system version="1">
  <cpu host_hash="0xa1" numaid="0" arch="arm64">
    <pci busid="0000:e0:00.0" class="0x030200" vendor="0x10de" device="0x2941">
      <gpu dev="0" sm="100" rank="0" gdr="1">
        <nvlink target="fffffff:ffff:ff" count="18" tclass="0x068000"/>
        <c2c bw="44712" count="5"/>
      </gpu>
    </pci>
    <pci busid="0000:03:00.0" class="0x020700" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic><net name="mlx5_0" speed="400000" port="1" guid="0x001" gdr="1"/></nic>
    </pci>
  </cpu>
  <cpu host_hash="0xb1" numaid="0" arch="arm64">
    <pci busid="0000:e0:00.0" class="0x030200" vendor="0x10de" device="0x2941">
      <gpu dev="0" sm="100" rank="2" gdr="1">
        <nvlink target="fffffff:ffff:ff" count="18" tclass="0x068000"/>
        <c2c bw="44712" count="5"/>
      </gpu>
    </pci>
    <pci busid="0000:03:00.0" class="0x020700" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic><net name="mlx5_0" speed="400000" port="1" guid="0x101" gdr="1"/></nic>
    </pci>
  </cpu>
  <cpu host_hash="0xa1" numaid="1" arch="arm64">
    <pci busid="0000:e1:00.0" class="0x030200" vendor="0x10de" device="0x2941">
      <gpu dev="1" sm="100" rank="1" gdr="1">
        <nvlink target="fffffff:ffff:ff" count="18" tclass="0x068000"/>
        <c2c bw="44712" count="5"/>
      </gpu>
    </pci>
    <pci busid="0010:03:00.0" class="0x020700" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic><net name="mlx5_1" speed="400000" port="1" guid="0x011" gdr="1"/></nic>
    </pci>
  </cpu>
  <cpu host_hash="0xb1" numaid="1" arch="arm64">
    <pci busid="0000:e1:00.0" class="0x030200" vendor="0x10de" device="0x2941">
      <gpu dev="1" sm="100" rank="3" gdr="1">
        <c2c bw="44712" count="5"/>
      </gpu>
    </pci>
    <pci busid="0010:03:00.0" class="0x020700" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic><net name="mlx5_1" speed="400000" port="1" guid="0x111" gdr="1"/></nic>
    </pci>
  </cpu>
</system>
