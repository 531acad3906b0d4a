# Removes what the stopped job has left on each client. Run it only after `nomad job stop allocguard` has finished.

variable "image" {
  default = "localhost/allocguard:0.1.0"
}

variable "keep_journal" {
  default = "false"
}

job "allocguard-purge" {
  type = "sysbatch"

  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }

  group "purge" {
    task "purge" {
      driver = "docker"

      config {
        image        = var.image
        args         = ["purge"]
        privileged   = true
        pid_mode     = "host"
        network_mode = "host"
      }

      env {
        ALLOCGUARD_ENTER_HOST   = "true"
        ALLOCGUARD_HOST_COPY    = "/opt/allocguard/allocguard"
        ALLOCGUARD_KEEP_JOURNAL = var.keep_journal
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }
  }
}
