//! Path records in the form that the CM takes from an application.

use rds_rdma_sys::cm::ibv_sa_path_rec;

/// The only kind that the CM takes: for management packets, primary, outbound, and inbound reversed.
const FLAGS: u32 = 1 | 1 << 1 | 1 << 3 | 1 << 5;

/// `struct ibv_path_data`: flags, then the PathRecord of the InfiniBand specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct PathData([u8; 72]);

impl PathData {
    /// The path that `record` describes, on another service level.
    pub(super) fn new(record: &ibv_sa_path_rec, service_level: u8) -> Self {
        // SAFETY: both unions are plain bytes.
        let (destination, source) = unsafe { (record.dgid.raw, record.sgid.raw) };
        let flow_and_hops = u32::from_be(record.flow_label) << 8 | u32::from(record.hop_limit);
        let reversible = u8::from(record.reversible != 0) << 7;
        // The record's LIDs and P_Key are in network order already.
        let fields: [&[u8]; 13] = [
            &FLAGS.to_ne_bytes(),
            // A reserved word, and the service id, which the CM supplies.
            &[0; 12],
            &destination,
            &source,
            &record.dlid.to_ne_bytes(),
            &record.slid.to_ne_bytes(),
            &flow_and_hops.to_be_bytes(),
            &[record.traffic_class, reversible | record.numb_path],
            &record.pkey.to_ne_bytes(),
            &[0, service_level],
            &[record.mtu_selector << 6 | record.mtu, record.rate_selector << 6 | record.rate],
            &[record.packet_life_time_selector << 6 | record.packet_life_time],
            // The preference, and reserved bytes.
            &[0; 7],
        ];
        Self(fields.concat().try_into().expect("the fields have fixed sizes"))
    }
}

#[cfg(test)]
mod tests {
    use rds_rdma_sys::verbs::ibv_gid;

    use super::*;

    /// RoCE has no LIDs and one P_Key, so no software device would notice these out of place.
    #[test]
    fn an_infiniband_path_keeps_all_but_its_service_level() {
        let record = ibv_sa_path_rec {
            dgid: ibv_gid { raw: [0xdd; 16] },
            sgid: ibv_gid { raw: [0x55; 16] },
            dlid: 0x0102_u16.to_be(),
            slid: 0x0304_u16.to_be(),
            flow_label: 0xa_bcde_u32.to_be(),
            hop_limit: 0x40,
            traffic_class: 0x60,
            reversible: 1,
            numb_path: 1,
            pkey: 0x8005_u16.to_be(),
            sl: 2,
            mtu_selector: 2,
            mtu: 5,
            rate_selector: 2,
            rate: 16,
            packet_life_time_selector: 2,
            packet_life_time: 18,
            ..Default::default()
        };
        let PathData(bytes) = PathData::new(&record, 11);
        assert_eq!(bytes[..4], 0x2b_u32.to_ne_bytes());
        assert_eq!(bytes[16..48], [[0xdd; 16], [0x55; 16]].concat());
        assert_eq!(bytes[48..56], [1, 2, 3, 4, 0x0a, 0xbc, 0xde, 0x40]);
        assert_eq!(bytes[56..65], [0x60, 0x81, 0x80, 5, 0, 11, 0x85, 0x90, 0x92]);
    }
}
