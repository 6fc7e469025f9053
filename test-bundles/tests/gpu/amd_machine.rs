//! A machine with AMD's kernel driver.

use crate::machine::Machine;

pub(crate) const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology";

impl Machine {
    /// A CPU, and an agent for each `(location_id, unique_id)`, with render minors from 128 and
    /// KFD's ids from 1000.
    pub(crate) fn with_agents(self, agents: &[(u32, u64)]) -> Self {
        self.node("/dev/kfd");
        self.write(&format!("{TOPOLOGY}/generation_id"), agents.len().to_string());
        self.write(&format!("{TOPOLOGY}/nodes/0/properties"), "cpu_cores_count 8\nsimd_count 0\n");
        for (index, (location, unique_id)) in agents.iter().enumerate() {
            let (dir, minor) = (format!("{TOPOLOGY}/nodes/{}", index + 1), 128 + index);
            let properties = format!(
                "simd_count 416\ngfx_target_version 90010\nlocation_id {location}\ndomain 1\n\
                 drm_render_minor {minor}\nhive_id 0\nunique_id {unique_id}\n"
            );
            self.write(&format!("{dir}/properties"), properties);
            self.write(&format!("{dir}/gpu_id"), format!("{}\n", 1000 + index));
            self.write(
                &format!("{dir}/mem_banks/0/properties"),
                "heap_type 1\nsize_in_bytes 4096\n",
            );
            self.write(&format!("/sys/class/drm/renderD{minor}/device/drm/card{index}/dev"), "");
            self.node(&format!("/dev/dri/renderD{minor}"));
            self.node(&format!("/dev/dri/card{index}"));
        }
        self
    }
}
