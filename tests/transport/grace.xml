<!-- Simulated GPUs as on a Grace host, with the first device of the tests' NCCL plug-in. -->
<system version="1">
  <cpu numaid="0" arch="arm64">
    <pci busid="0000:e0:00.0" class="0x030200"><gpu sm="90"><c2c bw="44712" count="10"/></gpu></pci>
    <pci busid="0000:e1:00.0" class="0x030200"><gpu sm="90"><c2c bw="44712" count="10"/></gpu></pci>
    <pci busid="0000:00:07.0" class="0x020700"/>
  </cpu>
</system>
