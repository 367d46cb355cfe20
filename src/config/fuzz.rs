//! The fuzz targets for the parsers of dat.conf and of the settings.

use super::{dat_conf, sources::Sources};
use crate::fuzzing::Target;

pub const DAT_CONF: Target = Target {
    name: "dat-conf",
    run: |bytes| {
        let mut wrong = 0;
        let entries = dat_conf::parse(bytes, |_, _| wrong += 1);
        assert!(entries.len() + wrong <= bytes.split(|&byte| byte == b'\n').count());
        assert!(entries.iter().all(|entry| (1..256).contains(&entry.name.len())));
    },
    seed: || {
        let line =
            r#"a u2.0 nonthreadsafe default /l/libdaploscm.so.2 dapl.2.0 "m\"0 0x1" "x=1" # c"#;
        format!("\u{feff}{line}\r\n{}", line.replace("oscm", "ofa")).into()
    },
};

pub const SETTINGS: Target = Target {
    name: "settings",
    run: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let variables: Vec<_> = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        let sources = Sources {
            provider_defaults: "",
            host_file: bytes,
            dat_conf_field: &text,
            variables: &variables,
        };
        let settings = sources.load(drop).settings;
        assert!(settings.service_level < 16 && (256..=4096).contains(&settings.reported_mtu));
        assert!(!settings.path_timeout.is_zero());
    },
    seed: || {
        let text = "qos_map=premium:0x60:3,economy:8 rails=a[01],^b,10.0.0.0/8 gid_index=auto multipath=Always\n\
                    DAPL_IB_MTU=0512\nDATRAIL_PATH_TIMEOUT=1.5s\nDAPL_IB_SL=3";
        text.into()
    },
};
