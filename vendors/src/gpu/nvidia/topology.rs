//! The links between cards and their NUMA nodes, from `nvidia-smi topo -m`.

use allocator_lib::numa::IdList;
use allocator_lib::{Call, Link};
use anyhow::Result;

use super::cards::Card;
use super::smi::{Smi, with_half_the_time};

/// Fills in the cards' NUMA nodes, and returns the links.
pub(super) fn read(smi: &Smi, call: &Call, cards: &mut [Card]) -> Result<Vec<Link>> {
    // MIG instances are asked about next, and can't be done without.
    let half = cards.iter().any(|card| card.mig).then(|| with_half_the_time(call));
    let matrix = smi.listing(half.as_ref().unwrap_or(call), &["topo", "-m"])?;
    // A terminal's underlining surrounds the header even when the output is a pipe.
    Ok(parse(&matrix.replace("\x1b[4m", "").replace("\x1b[0m", ""), cards))
}

fn parse(matrix: &str, cards: &mut [Card]) -> Vec<Link> {
    let mut lines = matrix.lines().skip_while(|line| !line.trim_start().starts_with("GPU"));
    let header = lines.next().unwrap_or_default();
    let columns: Vec<u32> = header.split_whitespace().map_while(index).collect();
    let cpu_column = header.split('\t').position(|name| name.trim() == "CPU Affinity");
    let cpu_column = cpu_column.filter(|_| header.contains("NUMA Affinity"));
    let mut links = Vec::new();
    for line in lines {
        let mut cells = line.split_whitespace();
        let Some(row) = cells.next().and_then(index) else { continue };
        if let Some(card) = cards.iter_mut().find(|card| card.index == Some(row)) {
            // The cell of CPUs can be empty, and tabs pad it when it is short.
            let rest = cpu_column.into_iter().flat_map(|cpus| line.split('\t').skip(cpus + 1));
            let mut numa = rest.map(str::trim).filter(|cell| !cell.is_empty());
            card.numa_node = numa.next().and_then(|node| node.parse().ok());
            // `GPU NUMA ID`. The driver takes a Grace GPU's memory from that node, which fails
            // outside the caller's cpuset (kernel-open/nvidia/os-interface.c).
            let own = numa.next().and_then(|nodes| nodes.parse::<IdList>().ok());
            card.memory_nodes = own.iter().flat_map(IdList::iter).collect();
        }
        // MIG instances can't use their card's links.
        let id = |i| cards.iter().find(|card| card.index == Some(i) && !card.mig)?.id().ok();
        for (column, cell) in columns.iter().zip(cells).filter(|(column, _)| **column > row) {
            if let (Some(a), Some(b), Ok(kind)) = (id(row), id(*column), cell.parse()) {
                links.push(Link::new(a, b, kind));
            }
        }
    }
    links
}

fn index(name: &str) -> Option<u32> {
    name.strip_prefix("GPU")?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_smi_topology() {
        let seed = "\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\nGPU0\t X \tNV4\t0-7\t0\t\t2-9\nGPU1\tNV4\t X \t\t1\t\tN/A\n";
        devlease_fuzz::seeds([seed]).and_corpus(&["gpu/topo"]).text(|matrix| {
            let mut cards = [0, 1, 2].map(|index| {
                let mut card = Card::at(&format!("0:0{index}:00.0")).unwrap();
                card.index = Some(index);
                card
            });
            let links = parse(matrix, &mut cards);
            assert!(links.iter().all(|link| link.a != link.b));
            !links.is_empty()
        });
    }
}
