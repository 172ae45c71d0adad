package scsi

// GetClusterFault returns why a gateway's unit cannot use its Ceph cluster, or nil. Unlike [Unit.Unreachable]
// it ignores damaged reservations, which every gateway has alike. It is always nil without [UnitConfig.Gateway].
func (u *Unit) GetClusterFault() error {
	if u.shared == nil || !u.settings.Load().Gateway {
		return nil
	}
	return u.shared.Fault()
}
