<!-- In the style of the file that aws-ofi-nccl writes: bridges, and the first NIC of each group. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:11:00.0">
      <pci busid="0000:14:00.0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    </pci>
  </cpu>
</system>
