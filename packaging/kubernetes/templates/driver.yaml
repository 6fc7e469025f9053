{{- /* The base's DaemonSet, with each value that is set. */}}
{{- $set := .Files.Get "driver.yaml" | fromYaml }}
{{- $pod := $set.spec.template.spec }}
{{- $driver := first $pod.containers }}
{{- $_ := set $set.metadata "namespace" .Release.Namespace }}
{{- range $key, $value := pick .Values "imagePullSecrets" "terminationGracePeriodSeconds" }}
{{- if $value }}{{ $_ := set $pod $key $value }}{{ end }}
{{- end }}
{{- range $key, $value := pick .Values "image" "imagePullPolicy" }}
{{- if $value }}{{ $_ := set $driver $key $value }}{{ end }}
{{- end }}
{{- /* A label is text, also where --set takes it for a number or for true. */}}
{{- range $key, $value := .Values.nodeSelector }}
{{- $_ := set $pod.nodeSelector $key (toString $value) }}
{{- end }}
{{- $_ := mergeOverwrite $driver.resources .Values.resources }}
{{- range $key, $value := pick .Values "config" "kubeletDir" "cdiDir" }}
{{- if $value }}{{ $_ := set $driver "args" (append $driver.args (printf "--%s=%s" (kebabcase $key) $value)) }}{{ end }}
{{- end }}
{{ toYaml $set }}
